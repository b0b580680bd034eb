import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close
from whole_models import OWN_OPS, Stack, llama, plan_of

import hotloop
from hotloop.agents.models import decode
from hotloop.agents.models.entrants import entrants_of
from hotloop.applying import apply_plan
from hotloop.tools.models.example import Example
from hotloop.tools.models.survey import survey
from hotloop.tools.partition.blocks import blocks
from hotloop.tools.replay.recording import Winner

IDS = torch.arange(3, 13).view(2, 5)
LENGTH = 16


def lively(model):
    """Weights so large that each token depends on all the others."""
    torch.manual_seed(0)
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.6)
    model.generation_config.update(pad_token_id=0, eos_token_id=None)
    return model.eval()


def planned(model, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "LEAST_LENGTH", {"cpu": LENGTH, "cuda": LENGTH})
        kwargs = {"input_ids": IDS.to(model.device), "max_new_tokens": 8}
        generation = decode.Generation(Example("model", model, (), kwargs))
    plan = plan_of(survey(generation.step, folder, blocks).regions.values())
    return generation, plan.model_copy(update={"decode": generation.decode, "device": model.device.type})


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return planned(lively(llama()), tmp_path_factory.mktemp("run"))[1]


@pytest.fixture
def models(plan, device):
    ours = apply_plan(plan.model_copy(update={"device": device}), lively(llama()).to(device))
    return ours, lively(llama()).to(device)


def same_text(models, ids=IDS, **kwargs):
    """Gives the steps that the fixed cache served."""
    before, found = models[0].generate.around.steps, []
    for model in models:
        torch.manual_seed(1)
        moved = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in kwargs.items()}
        found.append(model.generate(ids.to(model.device), **{"max_new_tokens": 8, **moved}))
    assert_close(*(getattr(each, "sequences", each) for each in found))
    return models[0].generate.around.steps - before


def test_a_step_is_cut_at_its_residual_stream(plan):
    heavy = [(x.source.count("nn.linear("), x.source.count("dot_product"), len(x.written)) for x in plan.regions]
    assert sorted(each for each in heavy if any(each)) == [(1, 0, 0), (3, 0, 0), (4, 1, 2)]


def test_each_block_of_a_step_is_found_again(tmp_path):
    generation, _ = planned(lively(llama()), tmp_path)
    assert all(spot.calls for spot in survey(generation.step, tmp_path, blocks).recording.spots)


def test_one_graph_serves_any_prompt_padding_and_sampling(models):
    assert same_text(models) == 7
    generate = models[0].generate.around
    replay = generate.kept[1].replay
    assert replay and generate.matcher.calls.total()
    assert same_text(models, IDS[:, :3], attention_mask=torch.tensor([[0, 0, 1], [1, 1, 1]])) == 7
    assert same_text(models, IDS[:, :1], do_sample=True, top_k=9, repetition_penalty=1.3) == 7
    assert same_text(models, guidance_scale=2.0) == 7
    ends = models[1].generate(IDS.to(models[1].device), max_new_tokens=4)[:, -1].tolist()
    with torch.inference_mode():
        assert same_text(models, eos_token_id=ends) <= 3
    assert same_text(models) == 7 and generate.kept[1].replay is replay


def test_a_text_outgrows_the_cache(models):
    assert same_text(models, max_new_tokens=LENGTH) == LENGTH - IDS.shape[1]


def test_a_streamer_gets_the_same_tokens_and_an_error_frees_the_step(models):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())
            if len(self) == 7:
                raise KeyError

    streamers = Streamer(), Streamer()
    for model, streamer in zip(models, streamers, strict=True):
        with pytest.raises(KeyError):
            model.generate(IDS.to(model.device), streamer=streamer, max_new_tokens=8)
    assert streamers[0] == streamers[1] and same_text(models) == 7


def test_other_calls_run_as_before(models):
    assert not same_text(models, IDS[:1], num_beams=2)
    assert not same_text(models, IDS[:1])
    assert not same_text(models, IDS.repeat(1, 4), max_new_tokens=2)
    assert not same_text(models, return_dict_in_generate=True)
    assert not same_text(models, use_cache=False, max_new_tokens=2)
    cache = transformers.DynamicCache()
    name = "cache" if "cache" in models[0].forward.__signature__.parameters else "past_key_values"
    models[0].generate(IDS.to(models[0].device), max_new_tokens=3, **{name: cache})
    assert cache.layers[0].keys.shape[2] == 7


def test_a_changed_model_is_not_replayed(models):
    same_text(models)
    for model in models:
        model.lm_head.weight.data = model.lm_head.weight.flip(0)
    assert same_text(models) == 7
    for model in models:
        model.model.layers[0].self_attn.scaling = 0.01
    assert same_text(models) == 7
    calls = []
    for model in models:
        model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    assert same_text(models) == 7 and len(calls) == 16


def test_an_adapter_that_comes_afterwards_is_in_the_graph(models):
    from peft import LoraConfig, get_peft_model

    same_text(models)
    texts = []
    for model in models:
        torch.manual_seed(0)
        settings = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        texts.append(get_peft_model(model, settings).eval().generate(input_ids=IDS.to(model.device), max_new_tokens=8))
    assert_close(*texts)
    assert models[0].generate.around.steps == 14 and models[0].generate.around.kept[1].replay


def test_copies_and_saved_settings_are_the_models_own(models, tmp_path):
    same_text(models)
    twin, pickled = copy.deepcopy(models[0]), pickle.loads(pickle.dumps(models[0]))
    torch.nn.init.zeros_(models[0].lm_head.weight)
    assert same_text((twin, models[1])) == 7 and same_text((twin, pickled)) == 7
    for model, name in zip(models, "ab", strict=True):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "generation_config.json"):
        assert (tmp_path / "a" / file).read_text() == (tmp_path / "b" / file).read_text()


def test_a_sliding_window_enters_the_race_as_a_graph(device, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=64, num_hidden_layers=1, sliding_window=7, **sizes)
    model = lively(transformers.MistralForCausalLM(config)).to(device)
    generation, plan = planned(model, tmp_path)
    entrants, uncaptured = entrants_of(generation.raced, plan)
    assert not uncaptured
    assert same_text((entrants["ours"].function.__self__, model), max_new_tokens=LENGTH) == LENGTH - IDS.shape[1]


def test_a_kernel_that_changes_the_text_is_noticed(plan):
    generation = decode.Generation(Example("model", lively(llama()), (), {"input_ids": IDS, "max_new_tokens": 8}))
    negated = OWN_OPS.replace(": function)", ": lambda *x: [-y for y in function(*x)])")
    winner = Winner(origin="inductor", kernel=negated)
    head = next(x.model_copy(update={"winner": winner}) for x in plan.regions if x.source.count("linear(") == 1)
    assert not generation.changes_text(plan) and generation.changes_text(plan.model_copy(update={"regions": [head]}))


def test_what_cannot_decode_is_told_why(plan, tmp_path):
    def optimize(model, **kwargs):
        hotloop.optimize(model, kwargs={"input_ids": IDS, **kwargs}, decode=True, out=tmp_path)

    with pytest.raises(hotloop.TaskError, match="not a decoder"):
        optimize(Stack())
    with pytest.raises(hotloop.TaskError, match="training mode"):
        optimize(llama())
    with pytest.raises(hotloop.TaskError, match="it has no cache"):
        optimize(lively(llama()), use_cache=False)
    with pytest.raises(hotloop.TaskError, match="no backward pass"):
        hotloop.optimize(llama(), [IDS], decode=True, backward=True)
    with pytest.warns(RuntimeWarning, match="decodes with a LlamaForCausalLM"):
        apply_plan(plan.model_copy(update={"regions": []}), Stack())
