import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from convserve import Classifier, train
from convserve.errors import ConvserveError, DataError, DeviceError
from convserve_export.command import command as export
from convserve_export.from_torch.source import Normalise
from convserve_training import api, loop, planning, stages, time_budget
from convserve_training.checkpoint import Checkpoint, weights_of
from convserve_training.command import command
from convserve_training.networks import whitened
from convserve_training.optim.temperature import Score
from convserve_training.run_folder import claim
from kit import COLOURS, convserve, plain

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "convserve"]
ON_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def terminated_while_writing(name, time, *arguments):
    """Run the command, which gets SIGTERM when the draft of the file `name` is about to take its place that time."""
    program = f"""
import itertools, signal, sys, convserve.cli
times = itertools.count(1)
sys.addaudithook(lambda event, args: event == "os.rename" and {name!r} in str(args[0]) and next(times) == {time}
                 and signal.raise_signal(signal.SIGTERM))
convserve.cli.main()
"""
    return subprocess.run([sys.executable, "-c", program, *arguments], timeout=300)


def same_weights(one, other, tolerance=0.0):
    ours, theirs = one.weights, other.weights
    return all(torch.allclose(ours[name], theirs[name], rtol=0, atol=tolerance) for name in theirs)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, paint):
    run = tmp_path_factory.mktemp("finished")
    train(paint, run, arch="small", epochs=10, device="cpu")
    return run


def test_a_run_leaves_a_model_that_has_learned_and_a_report(finished):
    files = {"checkpoint.pt", "model.onnx", "report.html", "report.json", "suspect-labels.csv"}
    assert {path.name for path in finished.iterdir()} == files
    classifier, report = Classifier(finished / "model.onnx"), json.loads((finished / "report.json").read_text())
    assert [classifier.predict(plain(name))[0].label for name in COLOURS] == [*COLOURS]
    assert (classifier.card.accuracy.top1, classifier.card.accuracy.confidence) == (1, report["confidence"])
    assert [epoch["number"] for epoch in report["epochs"]] == [*range(1, 11)]
    page = (finished / "report.html").read_text()
    for part in ("loss against epoch", "Confusion matrix", "Recall", "mistakes", "filter 31", "Calibration", "4 px"):
        assert part in page


def test_the_model_file_is_the_checkpoint_at_its_temperature(finished):
    state, classifier = Checkpoint.load(finished), Classifier(finished / "model.onnx")
    pixels = torch.randint(0, 256, (4, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    temperature = state.history[-1].temperature
    with torch.no_grad():
        logits = state.network().eval()(Normalise(state.recipe.mean, state.recipe.std)(pixels))
    assert abs(temperature - 1) > 0.1
    assert classifier.run(pixels.numpy()) == pytest.approx((logits / temperature).softmax(dim=1).numpy(), abs=1e-4)
    assert state.source().card.accuracy == classifier.card.accuracy


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_after_a_kill_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(finished, paint, fit, tmp_path, stop):
    line = [sys.executable, "-m", "convserve", "train", paint, "--out", tmp_path, "--arch", "small", "--epochs", "10"]
    with subprocess.Popen([*line, "--device", "cpu"], stderr=subprocess.PIPE, text=True) as process:
        assert any(note.startswith("Epoch 2/10") for note in process.stderr)
        process.send_signal(stop)
    assert 0 < Checkpoint.load(tmp_path).progress < 1
    assert same_weights(fit(paint, tmp_path, resume=True), Checkpoint.load(finished))
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint.pt", "model.onnx"}


def test_sigterm_in_the_middle_of_a_write_leaves_no_draft_and_a_run_that_resumes(paint, fit, tmp_path):
    options = ["--out", tmp_path, "--arch", "linear", "--epochs", "3", "--device", "cpu"]
    assert terminated_while_writing(".checkpoint.pt", 2, "train", paint, *options).returncode == 143
    assert (list(tmp_path.rglob("*.partial")), Checkpoint.load(tmp_path).epochs_done) == ([], 1)
    assert same_weights(fit(paint, tmp_path, resume=True), fit(paint, arch="linear", epochs=3))


def test_sigterm_in_the_middle_of_an_export_leaves_nothing(finished, tmp_path):
    assert terminated_while_writing(".m.onnx", 1, "export", finished, "--out", tmp_path / "m.onnx").returncode == 143
    assert list(tmp_path.iterdir()) == []


def test_sigterm_to_torchrun_ends_its_workers(paint, tmp_path):
    line = [*TORCHRUN, "train", paint, "--out", tmp_path, "--arch", "mlp", "--epochs", "100000", "--device", "cpu"]
    with subprocess.Popen(line, env=ON_LOOPBACK, stderr=subprocess.PIPE, text=True) as process:
        assert any(note.startswith("Epoch 2/") for note in process.stderr)
        process.terminate()
        rest = process.stderr.read()  # the workers hold this pipe too, so it ends when they do
    assert "closing signal SIGTERM" in rest
    assert "forcefully exiting" not in rest
    assert (list(tmp_path.rglob("*.partial")), Checkpoint.load(tmp_path).progress < 1) == ([], True)


def test_two_processes_learn_what_one_does(paint, fit, tmp_path):
    options = ["--out", tmp_path, "--arch", "mlp", "--epochs", "2", "--batch-size", "8", "--precision", "fp32"]
    line = [*TORCHRUN, "train", paint, *options, "--device", "cpu"]
    done = subprocess.run(line, env=ON_LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count("2 processes"), done.stdout.count("Wrote")) == (1, 1)
    alone = fit(paint, arch="mlp", epochs=2, batch_size=8, precision="fp32")
    assert same_weights(Checkpoint.load(tmp_path), alone, tolerance=1e-4)
    assert Classifier(tmp_path / "model.onnx").card.accuracy.top1 == 1


def test_a_seed_repeats_a_run_whatever_the_test_split_holds(paint, noisy_folders, fit, tmp_path):
    for seed in (1, 2):
        shutil.copytree(paint, tmp_path / f"{seed}/train")
        noisy_folders(tmp_path / f"{seed}/val", each=seed, seed=seed)
    first, again, other = (
        fit(tmp_path / data, arch="lenet", epochs=1, seed=seed) for data, seed in (("1", 7), ("2", 7), ("1", 8))
    )
    assert same_weights(first, again)
    assert first.history[-1].temperature == again.history[-1].temperature
    assert not same_weights(first, other, tolerance=1e-3)


def test_a_run_is_replaced_only_when_asked_and_resumed_only_as_itself(finished, paint, noisy_folders, fit, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    with pytest.raises(DataError, match="already holds a run"):
        fit(paint, run)
    with pytest.raises(DataError, match=r"--epochs is 9, but .* was started with 10"):
        fit(paint, run, resume=True, epochs=9)
    with pytest.raises(DataError, match=r"--size is 32x16, but .* was started with 16x16"):
        fit(paint, run, resume=True, size=(32, 16))
    with pytest.raises(DataError, match="not those that"):
        fit(noisy_folders(tmp_path / "other", each=19, seed=1), run, resume=True)
    with pytest.raises(DataError, match="does not exist"):
        fit(tmp_path / "typo", run, overwrite=True)
    with claim(run, "resume"), pytest.raises(DataError, match="another `convserve train`"):
        fit(paint, run, resume=True)
    assert (run / "checkpoint.pt").read_bytes() == (finished / "checkpoint.pt").read_bytes()
    assert fit(paint, run, overwrite=True, arch="linear", epochs=1).recipe.arch == "linear"


def test_minutes_end_the_schedule_by_the_clock(paint, fit, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(1).__next__)  # each look at it takes a second
    for module in (api, loop, time_budget):
        monkeypatch.setattr(module, "time", clock)
    state = fit(paint, arch="linear", minutes=1)
    assert 30 < state.recipe.training_s < 60
    assert sum(epoch.seconds for epoch in state.history) == pytest.approx(state.recipe.training_s, abs=4)
    assert state.progress >= 1


@pytest.mark.parametrize(("epochs", "distorted"), [(15, 0), (20, 12)])
def test_only_the_middle_of_a_long_run_is_distorted(paint, fit, monkeypatch, epochs, distorted):
    seen = []
    monkeypatch.setattr(whitened, "erase", lambda images, share: seen.append(share) or images)
    fit(paint, arch="small", epochs=epochs, batch_size=1000)  # one step in each epoch
    assert seen == [0.3] * distorted


def test_divergence_is_an_error(paint, fit):
    with pytest.raises(DataError, match="diverged"):
        fit(paint, arch="mlp", learning_rate=1e30, epochs=2)


def test_fp16_learns_through_its_loss_scaler(paint, fit):
    assert fit(paint, arch="mlp", epochs=3, precision="fp16").history[-1].val_top1 == 1


def test_the_default_network_follows_the_images(paint, fit, tmp_path, capsys):
    for file in shutil.copytree(paint, tmp_path / "grey").glob("*/*"):
        with Image.open(file) as image:
            image.convert("L").save(file)
    states = [fit(data, epochs=1) for data in (paint, tmp_path / "grey")]
    assert [(state.recipe.arch, state.card.resize.shape) for state in states] == [
        ("medium", (16, 16, 3)),
        ("small", (16, 16, 1)),
    ]
    assert "Network: medium, from scratch" in capsys.readouterr().err


def test_a_list_of_layers_prints_its_report_before_training(paint, fit, capsys):
    fit(paint, arch="conv 5x5x16, pool, conv, pool, dense", size=(32, 32), epochs=1)
    before_training = capsys.readouterr().err.partition("Epoch 1")[0]
    assert ["conv1", "Conv", "16x28x28", "5x5", "1,216", "940,800"] in [
        line.split()[:6] for line in before_training.splitlines()
    ]


def test_hog_exports_and_classifies(paint, tmp_path):
    classifier = Classifier(train(paint, tmp_path, arch="hog", device="cpu"))
    assert classifier.card.accuracy.top1 == 1


@pytest.fixture
def backbone(backbones, monkeypatch):
    """A pretrained network, for which any number of images is enough to fine-tune on."""
    monkeypatch.setattr(planning, "FEWEST_TO_FINE_TUNE", 0)
    return backbones["vit"]


def test_a_head_that_makes_no_mistakes_is_not_fine_tuned(paint, backbone, fit, capsys):
    state = fit(paint, arch=backbone, size=(32, 32))
    assert [(epoch.number, epoch.val_top1) for epoch in state.history] == [(0, 1)]
    assert "No fine-tuning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("losses", "epochs", "kept"), [([1.1, 1.2], 2, 0), ([0.9, 0.95, 0.95], 3, 1), ([1.1, 0.9, 0.8, 0.7], 4, 4)]
)
def test_fine_tuning_is_kept_only_as_far_as_validation_gains(paint, backbone, fit, monkeypatch, losses, epochs, kept):
    scores, validated_head, seen = iter(losses), stages.validated_head, []

    def copy_weights(network):
        seen.append(network.head.weight.detach().clone())
        return weights_of(network)

    monkeypatch.setattr(stages, "validated_head", lambda *given: (validated_head(*given)[0], Score(0.1, 1.0, 1.0)))
    monkeypatch.setattr(loop, "score", lambda *_: Score(0.1, next(scores), 1.0))
    for module in (stages, loop):
        monkeypatch.setattr(module, "weights_of", copy_weights)
    state = fit(paint, arch=backbone, size=(32, 32))
    assert (state.epochs_done, state.source().card.provenance["epochs"]) == (epochs, kept)
    assert [torch.equal(weights, state.weights["head.weight"]) for weights in seen] == [
        number == kept for number in range(epochs + 1)
    ]


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_a_device_that_is_absent_is_an_error_before_anything_is_written(paint, tmp_path, monkeypatch, device):
    for backend in (torch.backends.mps, torch.cuda):
        monkeypatch.setattr(backend, "is_available", lambda: False)
    with pytest.raises(DeviceError, match=f"device {device} .*; use --device cpu"):
        train(paint, tmp_path / "run", device=device)
    assert not (tmp_path / "run").exists()


def test_a_full_disk_ends_in_one_line_and_leaves_no_draft(paint, tmp_path):
    def small_disk():  # there is room for the decoded images, but not for the checkpoint
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    options = ["--out", tmp_path, "--arch", "mlp", "--epochs", 1, "--device", "cpu"]
    notes = convserve("train", paint, *options, status=1, preexec_fn=small_disk).stderr
    assert "Traceback" not in notes
    assert notes.splitlines()[-1].startswith(f"error: {tmp_path / 'checkpoint.pt'}: File too large; free some space")
    assert list(tmp_path.iterdir()) == []


def test_export_refuses_to_replace_the_checkpoint(finished):
    before = (finished / "checkpoint.pt").read_bytes()
    with pytest.raises(ConvserveError, match="would be lost"):
        export(str(finished), finished / "checkpoint.pt")
    assert (finished / "checkpoint.pt").read_bytes() == before


def test_the_classes_are_printed_and_can_be_named_by_their_depth(noisy_folders, tmp_path, capsys):
    for seed, kind in enumerate(("color", "grayscale")):
        noisy_folders(tmp_path / "raw" / kind, each=5, seed=seed)
    command(tmp_path / "raw", tmp_path / "run", class_depth=2, arch="linear", size="12x8", epochs=1, device="cpu")
    assert "3 classes: blue (10), green (10), red (10)" in capsys.readouterr().err
    assert Classifier(tmp_path / "run/model.onnx").card.resize.shape == (8, 12, 3)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": Payload()}, tmp_path / "checkpoint.pt")
    with pytest.raises(DataError, match="not a convserve checkpoint"):
        Checkpoint.load(tmp_path)
    assert not (tmp_path / "ran").exists()
