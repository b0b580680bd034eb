import json
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner
from whole_models import llama

from hotloop.agents.models import pretrained
from hotloop.agents.search.options import Options
from hotloop.cli import app
from hotloop.tasks.dims import parse_dims
from hotloop.tools.models.pretrained import checkpoint

LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, IMAGE = LAYERS | {"vocab_size": 50}, LAYERS | {"image_size": 16, "patch_size": 8}
LLAMA, BERT = TEXT | {"model_type": "llama"}, TEXT | {"model_type": "bert", "max_position_embeddings": 18}
T5 = {"model_type": "t5", "vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def example(here, config=None, specs=(), **options):
    if config:
        (here / "config.json").write_text(json.dumps(config))
    return pretrained.example_of(checkpoint.find("hf:model"), Options(device="cpu", **options), specs)


def shapes(call):
    return {name: tuple(each.shape) for name, each in call.kwargs.items() if isinstance(each, torch.Tensor)}


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (LLAMA, {"input_ids": (2, 128), "labels": (2, 128)}),
        (BERT | {"architectures": ["BertForSequenceClassification"]}, {"input_ids": (2, 16), "labels": (2,)}),
        (BERT | {"architectures": ["BertForMultipleChoice"]}, {"input_ids": (2, 2, 16), "labels": (2,)}),
        (T5, {"input_ids": (2, 128), "decoder_input_ids": (2, 128), "labels": (2, 128)}),
        (IMAGE | {"model_type": "vit"}, {"pixel_values": (2, 3, 16, 16), "labels": (2,)}),
    ],
)
def test_a_config_alone_gives_a_training_step_with_a_loss(config, wanted, here):
    call = example(here, config, backward=True)
    assert shapes(call) == wanted and call.model.training and "random" in call.notes[0]
    assert call.results()["output['loss']"].isfinite()


def test_the_labels_follow_an_input_that_is_given(here):
    call = example(here, LLAMA, ["input_ids=i64[3,7]:0..9"], backward=True)
    assert shapes(call) == {"input_ids": (3, 7), "labels": (3, 7)} and call.kwargs["input_ids"].max() < 9


def test_a_range_names_its_axis_in_each_input(here):
    (here / "config.json").write_text(json.dumps(BERT | {"architectures": ["BertForMultipleChoice"]}))
    call = pretrained.example_of(checkpoint.find("hf:model"), Options(device="cpu"), (), parse_dims(["seq=2:9"]))
    assert shapes(call) == {"input_ids": (1, 2, 9)} and call.axes == {"input_ids": {2: "seq"}}


def test_the_printed_line_loads_the_model_that_was_optimised(here):
    import transformers

    llama().bfloat16().save_pretrained(here, max_shard_size="4KB")
    call = example(here, specs=["seq=5"])
    again = eval(call.source, {"torch": torch, "transformers": transformers})
    assert_close(replace(call, model=again).results(), call.results(), rtol=0, atol=0)
    assert_close(call.model.state_dict(), llama().bfloat16().state_dict())


def test_a_default_length_shrinks_to_fit(here, monkeypatch):
    call = example(here, LLAMA)
    row = pretrained._row_bytes(call)
    monkeypatch.setattr(pretrained, "free_bytes", lambda device: 2 * row)
    assert shapes(example(here)) == {"input_ids": (1, 64)}


def test_a_config_names_no_kernel_to_fetch(here):
    call = example(here, LLAMA | {"attn_implementation": "someone/kernel"})
    assert call.model.config._attn_implementation == "sdpa"


REMOTE = {"auto_map": {"AutoModel": "code.Own"}, "architectures": ["Own"]}
INDEX = {"model.safetensors.index.json": '{"weight_map": {"w": "part.bin"}}'}


@pytest.mark.parametrize(
    ("config", "files", "flags", "words"),
    [
        (None, {}, [], "has no config.json"),
        (None, {"config.json": "{"}, [], "is not JSON"),
        ({"model_type": "unheard"}, {}, [], "knows no model_type 'unheard'"),
        (LLAMA | REMOTE, {"code.py": "raise SystemExit(9)"}, [], "runs no remote code"),
        (LLAMA, {"pytorch_model.bin": ""}, [], "no pickle"),
        (LLAMA, INDEX | {"part.bin": ""}, [], "not a safetensors file"),
        (LLAMA, {"model.safetensors": "cut"}, [], "loading its weights"),
        (LLAMA | {"vocab_size": 2**40}, {}, [], "too large for the CPU"),
        (LLAMA, {}, ["--input", f"batch={2**40}"], "at this size of input"),
        (LLAMA, {}, ["--input", "pixels=f32[2]"], "takes input_ids"),
        (LLAMA, {}, ["--input", "input_ids=i64[1,9]:50..60"], "integers in 0..50"),
        (LLAMA, {}, ["--frozen-weights"], "does not apply"),
        (BERT, {}, ["--input", "seq=40"], "18 positions"),
        (BERT, {}, ["--decode"], "only a decoder"),
    ],
)
def test_bad_input_exits_2_with_its_cause(config, files, flags, words, here):
    for name, text in (files | ({"config.json": json.dumps(config)} if config else {})).items():
        (here / name).write_text(text)
    ran = CliRunner().invoke(app, ["optimize", "hf:model", "--device", "cpu", *flags])
    assert ran.exit_code == 2 and words in ran.stderr, ran.stderr


def test_without_transformers_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)
    ran = CliRunner().invoke(app, ["optimize", "hf:model"])
    assert ran.exit_code == 2 and "hotloop[hf]" in ran.stderr
