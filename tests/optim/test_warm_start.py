import copy

import pytest
from support.compare import assert_all_close
from support.examples import features
from support.stock_models import MLP, algorithm1, seeded_step

import svi_ext
from svi_ext.optim import WarmStart


def rules(model):
    return [layer.rule for layer in model.layers]


def test_a_converted_model_switches_to_backprop():
    original, x = MLP().double(), features(*MLP.shape)
    svi, backprop = algorithm1(original, MLP.layers, x), seeded_step(original, x)
    model = svi_ext.convert(copy.deepcopy(original))
    schedule = WarmStart(model, svi_steps=2)
    for want in (svi, svi, backprop, backprop):
        assert_all_close(seeded_step(model, x), want)
        schedule.step()


def test_each_part_of_a_converted_model_can_have_its_own_schedule():
    original, x = MLP().double(), features(*MLP.shape)
    svi, backprop = algorithm1(original, MLP.layers, x), seeded_step(original, x)
    model = svi_ext.convert(copy.deepcopy(original))
    WarmStart(model.b, svi_steps=1).step()
    want = svi | {name: backprop[name] for name in ("b.weight.grad", "b.bias.grad")}
    assert_all_close(seeded_step(model, x), want)


def test_a_layers_own_rule_holds_until_the_switch():
    model = svi_ext.models.MLP(3, 4, 2)
    schedule = WarmStart(model, svi_steps=2)
    svi_ext.set_rule(model.layers[0], "backprop")
    schedule.step()
    assert rules(model) == ["backprop", "svi"]
    schedule.step()
    assert rules(model) == ["backprop", "backprop"]


@pytest.mark.parametrize("steps", [0, 2, 3, 4])
def test_a_state_resumes_the_schedule(steps):
    saved = WarmStart(svi_ext.models.MLP(3, 4, 2), svi_steps=3)
    for _ in range(steps):
        saved.step()
    model = svi_ext.models.MLP(3, 4, 2)
    schedule = WarmStart(model, svi_steps=0)
    schedule.load_state_dict(saved.state_dict())
    for step in range(steps, 5):
        assert {schedule.rule, *rules(model)} == {"svi" if step < 3 else "backprop"}
        schedule.step()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="convert"):
        WarmStart(MLP(), svi_steps=1)
    model = svi_ext.models.MLP(3, 4, 2)
    with pytest.raises(TypeError, match="svi_steps"):
        WarmStart(model, svi_steps=0.1)
    schedule = WarmStart(model, svi_steps=2)
    state = schedule.state_dict()
    for bad in ({"format_version": 2}, {"steps": -1}, {"more": 1}):
        with pytest.raises(ValueError, match=r"format_version|steps"):
            schedule.load_state_dict(state | bad)
    assert schedule.state_dict() == state
