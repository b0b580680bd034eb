import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from whole_models import Stack, llama, plan_of, regions_of

import hotloop
from hotloop.tools.replay import recording

IDS = torch.arange(16).view(2, 8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    _, regions = regions_of(llama(), folder, backward=True, input_ids=IDS, labels=IDS)
    recording.save(folder, plan_of(regions))
    return folder


def kernel_calls(model):
    return model.forward.around.__self__.calls.total()


def test_the_model_stays_what_it_was(run, tmp_path):
    model, plain = hotloop.apply(hotloop.apply(llama(), run), run), llama()
    assert type(model) is type(plain) and list(model.state_dict()) == list(plain.state_dict())
    padded = {"input_ids": IDS, "attention_mask": (IDS % 8 > 1).long(), "max_new_tokens": 3, "do_sample": False}
    assert_close(model.generate(**padded), plain.generate(**padded))
    assert kernel_calls(model)
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), plain.state_dict())


def test_a_copy_runs_on_its_own_weights(run):
    model = hotloop.apply(llama(), run)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    wanted = model(IDS).logits
    torch.nn.init.zeros_(model.lm_head.weight)
    for each in copies:
        assert_close(each(IDS).logits, wanted)


def test_a_pickled_model_needs_no_hotloop(run):
    pickled = pickle.dumps(hotloop.apply(llama(), run))
    assert b"hotloop" not in pickled
    assert_close(pickle.loads(pickled)(IDS).logits, llama()(IDS).logits)


def test_an_export_has_the_models_own_ops(tmp_path):
    x = torch.randn(4, 8)
    recording.save(tmp_path, plan_of(regions_of(Stack(depth=1), tmp_path, x)[1]))
    exported = torch.export.export(hotloop.apply(Stack(depth=1), tmp_path), (x,))
    assert_close(exported.module()(x), Stack(depth=1)(x))


def test_a_replica_for_another_device_has_a_forward_of_its_own(run):
    replica = hotloop.apply(llama(), run)._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("terms", [{}, {"gradient_checkpointing": True}, {"bf16": True}])
def test_the_trainer_trains_it_as_it_trains_the_original(terms, run, tmp_path):
    from transformers import Trainer, TrainingArguments

    model, plain = hotloop.apply(llama(), run), llama()
    for each in (model, plain):
        settings = TrainingArguments(tmp_path, max_steps=2, per_device_train_batch_size=2, use_cpu=True, **terms)
        rows = [{"input_ids": row, "labels": row, "unused": "text"} for row in IDS]
        Trainer(each, settings, train_dataset=rows).train()
    assert_close(model.state_dict(), plain.state_dict())
    matcher = model.forward.around.__self__ if not terms else None
    assert terms or any("cross_entropy" in each.source for each in matcher.regions if matcher.calls[each.key])
    assert "bf16" in terms or kernel_calls(model)


def test_an_adapter_that_comes_afterwards_is_not_skipped(run):
    from peft import LoraConfig, get_peft_model

    found = []
    for model in (hotloop.apply(llama(), run), llama()):
        torch.manual_seed(0)
        adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        adapted(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
        found.append([each.grad for each in adapted.parameters() if each.requires_grad])
    assert_close(*found)


def test_another_model_gets_the_regions_that_match_and_is_told_how_many(run):
    with pytest.warns(RuntimeWarning, match="regions match") as caught:
        model = hotloop.apply(llama(hidden=64), run)
    regions = recording.read(run, recording.Plan).regions
    without_the_mlp = [each for each in regions if "silu" not in each.source]
    assert f"{len(without_the_mlp)} of the run's {len(regions)} regions" in str(caught[0].message)
    call = {"input_ids": IDS, "labels": IDS, "use_cache": False}
    assert_close(model(**call).loss, llama(hidden=64)(**call).loss)
    assert kernel_calls(model)


def test_bad_input_names_its_cause(run, tmp_path):
    with pytest.raises(hotloop.TaskError, match="no such folder"):
        hotloop.apply(Stack(), tmp_path / "missing")
    with pytest.raises(hotloop.TaskError, match=r"expected an nn\.Module"):
        hotloop.apply(len, run)
    (tmp_path / "plan.json").write_text((run / "plan.json").read_text()[:100])
    with pytest.raises(hotloop.TaskError, match="cut off"):
        hotloop.apply(Stack(), tmp_path)
    with pytest.raises(hotloop.TaskError, match="unexpected keyword argument 'y'"):
        hotloop.optimize(Stack(), kwargs={"y": IDS}, out=tmp_path / "run")
