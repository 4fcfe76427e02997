from types import SimpleNamespace

import onnx
import pytest

from convserve_service.scheduling.memory_plan import plan_memory
from convserve_service.settings import Settings, SettingsError
from kit import colour_model, convserve, plain, serving


def entry(file_mb, resident_mb, side):
    file = SimpleNamespace(size=file_mb * 1e6)
    return SimpleNamespace(file=file, resident_mb=resident_mb, input_pixels=side**2, device="cpu", engine="onnxruntime")


RESNET18, LIGHT = entry(47, 115, 224), entry(0.3, 60, 32)


def plan(model, cores=2, **options):
    """A light model gets a process for each core."""
    return plan_memory(Settings(**options), [model], cores, lambda cores: cores if model is LIGHT else 1)


def test_with_no_limit_the_defaults_stand():
    settings, notes = plan(RESNET18)
    assert (settings.model_dump(), notes) == (Settings(cores=2, workers=1).model_dump(), ())


@pytest.mark.parametrize("memory_mb", [512, 1000, 3221, 64_000])
@pytest.mark.parametrize("cores", [1, 2, 64])
@pytest.mark.parametrize("model", [RESNET18, LIGHT])
def test_all_that_can_be_in_use_at_once_fits(model, cores, memory_mb):
    settings, notes = plan(model, cores, memory_mb=memory_mb)
    processes = settings.workers * (model.resident_mb + 3 * settings.max_body_mb)
    lanes = settings.cores * (settings.max_batch * model.input_pixels * 320e-6 + 16)
    assert processes + lanes + 2 * settings.upload_budget_mb + settings.decode_budget_mb < memory_mb - 100
    assert settings.upload_budget_mb >= 1.9 * settings.max_body_mb >= 5
    assert settings.max_megapixels >= 12
    assert not any("more memory than there is" in note for note in notes)


def test_a_pod_keeps_the_limits_that_a_client_meets_and_a_small_container_says_what_it_lowered():
    assert plan(RESNET18, memory_mb=3221).notes == ()
    (note,) = plan(LIGHT, 64, memory_mb=512).notes
    assert all(flag in note for flag in ("512 MB", "--cores 2", "--max-body-mb", "--max-megapixels"))


def test_what_the_user_states_stands_and_an_excess_is_noted():
    settings, notes = plan(RESNET18, memory_mb=1000, max_body_mb=100, decode_budget_mb=2000)
    assert (settings.max_body_mb, settings.upload_budget_mb, settings.decode_budget_mb) == (100, 100, 2000)
    assert "more memory than there is" in notes[-1]


def test_models_that_do_not_fit_stop_start_up(tmp_path):
    with pytest.raises(SettingsError, match=r"takes at least 3\d\d MB of memory, and the limit is 256"):
        plan(RESNET18, memory_mb=256)
    (line,) = convserve("serve", colour_model(tmp_path / "m.onnx"), "--memory-mb", 64, status=1).stderr.splitlines()
    assert "m.onnx does not fit" in line


def test_a_view_that_would_not_fit_is_refused(tmp_path):
    model = colour_model(tmp_path / "m.onnx")
    padded = onnx.load(model)
    padded.doc_string = "." * 40_000_000  # the file's size is what counts
    onnx.save(padded, model)
    with serving(model, "--memory-mb", 360, "--cores", 1) as server:
        refusal = server.post("/models/m/explain", plain("red"))
        assert (refusal.status, server.post("/predict", plain("red")).status) == (503, 200)
        assert "looking inside a model takes up to 280 MB" in refusal.json["error"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_server_follows_its_plan(colours, workers):
    with serving(colours, "--memory-mb", 512, "--cores", 2, "--workers", workers) as server:
        assert server.post("/predict", plain("red", (4000, 3000), "JPEG")).status == 200
        assert server.post("/predict", plain("red", (12_000, 9_000), "JPEG")).json["code"] == "image_too_large"
        assert server.post("/models/colours/explain", plain("red")).status == 200
        assert server.post("/predict", bytes(30_000_000)).json["code"] == "body_too_large"
