"""A CPU build of Paddle takes enable_use_gpu's arguments and ignores them, so this tests only what is refused."""

import paddle
import pytest
from helpers import small_vit
from paddle.inference import Config, PrecisionType
from paddle.static import InputSpec
from samples import FIXTURES

import paddle_fused_vit as pfv


def saved(folder, model, shape=(None, 3, 32, 32)):
    paddle.jit.save(model, str(folder / "model"), [InputSpec(list(shape), "float32")])
    return str(folder / "model.json"), str(folder / "model.pdiparams")


@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16", "weight_only_int4"])
def test_a_mode_needs_a_model_in_its_precision(tmp_path, precision):
    files = saved(tmp_path, pfv.fuse(small_vit(), precision))
    Config(*files).enable_use_gpu(100)
    Config(*files).enable_use_gpu(100, 0, PrecisionType.Float32)
    for wanted, mode in (("fp16", PrecisionType.Half), ("bf16", PrecisionType.Bfloat16)):
        if wanted == precision:
            Config(*files).enable_use_gpu(100, 0, mode)
        else:
            with pytest.raises(ValueError, match=f'{mode.name} needs .* was in {precision}: .*precision="{wanted}"'):
                Config(*files).enable_use_gpu(100, 0, mode)


def test_format_1_is_refused_too():
    pfv.register()
    with pytest.raises(ValueError, match="was in int8"):
        Config(str(FIXTURES / "format1"), "int8").enable_use_gpu(100, precision_mode=PrecisionType.Half)


def test_other_models_are_left_alone(tmp_path):
    class Norm(paddle.nn.LayerNorm):
        def forward(self, x):
            return pfv.ops.layer_norm(x, self.weight, self.bias)

    pfv.register()
    for model in (paddle.nn.Linear(8, 8), Norm(8)):
        Config(*saved(tmp_path, model, [None, 8])).enable_use_gpu(100, 0, PrecisionType.Half)
    Config().enable_use_gpu(100, 0, PrecisionType.Half)


def test_a_config_that_asked_before_it_had_the_model(tmp_path, monkeypatch):
    files = saved(tmp_path, pfv.fuse(small_vit()))
    made_before = Config(*files)
    monkeypatch.setattr(Config, "use_gpu", lambda _: True)
    monkeypatch.setattr(Config, "summary", lambda _: "| enable_gpu_mixed | 1 |\n| mixed_precision_mode   | fp16 |")
    for step in (
        lambda: Config().set_model(*files),
        lambda: Config().set_prog_file(files[0]),
        lambda: paddle.inference.create_predictor(made_before),
    ):
        with pytest.raises(ValueError, match="Half needs"):
            step()
