from convserve_training.api import train as train

from convserve.comparison.api import compare as compare
from convserve.errors import ConvserveError as ConvserveError
from convserve.evaluation.api import evaluate as evaluate
from convserve.imaging.decode import read_image as read_image
from convserve.report import layer_report as layer_report
from convserve.runtime.answer import Answer as Answer
from convserve.runtime.answer import Answers as Answers
from convserve.runtime.answer import Prediction as Prediction
from convserve.runtime.classifier import Classifier as Classifier
from convserve_export.api import export as export
from convserve_export.optimize.pipeline import optimize as optimize
