import math

import pytest

from swarm_ray.core.exit_conditions import describe_unmet_condition, parse_condition
from swarm_ray.core.metrics import parse_metrics
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.text import format_truncation_marker


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("rmse=9000\r\nrmse: 4.2e3\r\n", {"rmse": 4200}),
        ("acc=0.9, loss=-.5", {"acc": 0.9, "loss": -0.5}),
        ('a=1\n{"a": 2,\n "val": {"loss": 3}, "ok": true}\nb=4', {"a": 2, "val.loss": 3, "b": 4}),
        ("{'rmse': np.float64(12.5), 'n': 3}", {"rmse": 12.5, "n": 3}),
        ("result: rmse=\x1b[32m7\x1b[0m", {"rmse": 7}),
        ("rmse=5,200.5", {"rmse": 5200.5}),
        *(
            (f"rmse=1\nrmse={invalid_value}", {})
            for invalid_value in ("nan", "-inf", "1e999", "None", "5,200", "5k", "1.2.3", "")
        ),
        ('rmse=1\n{"rmse": NaN}', {}),
    ],
)
def test_parse_metrics_returns_last_finite_value(output, expected):
    assert parse_metrics(output) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("acc: 0.1, baseline acc: 0.99", 0.1),
        ("acc=0.1 (best acc=0.99)", 0.1),
        ("acc: 0.1\nBest acc: 0.99", 0.1),
        ("acc=0.1\n[baseline] acc=0.99", 0.1),
        ("{'acc': 0.1, 'baseline': {'acc': 0.99}}", 0.1),
        ("baseline acc: 0.99", None),
        ("acc=0.1, best val acc=0.99", None),
        ("acc=0.99\nTarget missed: acc=0.1", None),
        ("val acc: 0.1\ntrain acc: 0.99", None),
        ("acc: 0.1, teacher acc: 0.99", None),
        ("train acc: 0.99, val acc: 0.1\nFinal acc: 0.95", 0.95),
        ("epoch 2 acc=0.5\nepoch 3 acc=0.95", 0.95),
        ("Test acc: 0.5\nTest acc: 0.95", 0.95),
        ("acc=0.5\nresult: best_loss=0.2 acc=0.95", 0.95),
        ("acc=0.5\nbest_loss=nan acc=0.5", 0.5),
        (f"acc=0.99{format_truncation_marker(50_000)}1\n2", None),
        (f"baseline{format_truncation_marker(50_000)} acc=0.99\n2", None),
        (f"acc=0.1{format_truncation_marker(50_000)}1\nacc=0.95", 0.95),
    ],
)
def test_parse_metrics_ignores_reference_and_ambiguous_values(output, expected):
    assert parse_metrics(output).get("acc") == expected


def test_shortfall_ranks_iterations():
    condition = parse_condition("acc >= 0.9 and loss < -0.5")
    iterations = [{"acc": 0.9, "loss": -1}, {"acc": 0.9, "loss": -0.5}, {"acc": 0.5, "loss": -0.5}, {"acc": 1}]
    met, tie, worse, missing = map(condition.compute_shortfall, iterations)
    assert met == 0
    assert met < tie < worse < missing
    assert missing == math.inf
    assert [condition.is_met(iteration) for iteration in iterations] == [True, False, False, False]
    assert "loss < -0.5 is not met" in condition.describe_result({"acc": 1})


def test_any_alternative_meets_condition_and_nan_does_not():
    assert parse_condition("a < 1 and b < 1 or c == 2").is_met({"C": 2})
    assert not parse_condition("a != 1").is_met({"a": math.nan})


@pytest.mark.parametrize("text", ["", "rmse", "a = 1", "a < b", "a < 5,000", "a < 1e999", "len('x') > 0", "a < 1 and"])
def test_parse_condition_rejects_non_comparisons(text):
    with pytest.raises(SwarmError, match="not a comparison"):
        parse_condition(text)


@pytest.mark.parametrize(
    ("condition", "output", "expected"),
    [
        ("mem < 512", "mem=3GB", "mem < 512 is not met: mem is 3GB, in GB, but the condition has no unit"),
        ("mem < 512", "mem: 3 GB used", "mem < 512 is not met: mem is 3GB, in GB, but the condition has no unit"),
        ("mem < 512MB", "mem=3GB", "mem < 512MB is not met: mem is 3GB"),
        ("mem < 512MB", "mem=3", "mem < 512MB is not met: mem is 3, in no unit, but the condition has MB"),
        ("mem < 512MB", "mem=3GB\nmem=0.4GiB", ""),
        ("time == 1.5 s", '{"time": "1500ms"}', ""),
        ("mean < 4", "mean=3 min=1", ""),
        ("acc > 90", "acc=91%", ""),
    ],
)
def test_units_are_converted_or_named(condition, output, expected):
    assert describe_unmet_condition(condition, output) == expected
