"""Engines that scale each row and column, at the edges of what their sums can hold."""

from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, ffn_of, run_both
from test_layers import normal


def ffn(target, x, fc1, fc2):
    weights = {"mlp.fc1.weight": fc1.astype(np.float32), "mlp.fc2.weight": fc2.astype(np.float32)}
    return run_both(target, ffn_of(weights), weights, x.astype(np.float32))


@pytest.mark.parametrize("depth", [2, 9, 64, 3000])
def test_rows_that_are_parallel_to_a_column(target, depth):
    """These give the largest sums that there can be."""
    for pattern in (np.ones(depth), np.sign(normal(depth)), normal(depth), np.arange(depth) < 8):
        unit = pattern / np.linalg.norm(pattern)
        fc1, fc2 = np.outer(unit, [1, -1]), np.outer([1, 2], np.ones(depth))
        assert_close(target, *ffn(target, np.outer([5, -5], unit), fc1, fc2))


def test_rows_and_columns_of_any_size(target):
    x, fc1, fc2 = np.abs(normal(3, 70)), np.abs(normal(70, 40)), normal(40, 70)
    for size in (1e-2, 1e2) if target.precision == "fp16" else (1e-16, 1e-8, 1e17):
        assert_close(target, *ffn(target, x * size, fc1 / size, fc2))


def test_zeros_give_zeros(target):
    x, fc2 = normal(4, 70), normal(40, 70)
    x[1] = fc2[:, 3] = 0
    actual, expected = ffn(target, x, normal(70, 40) / 8, fc2)
    assert_close(target, actual, expected)
    assert max(np.abs(actual[1]).max(), np.abs(actual[:, 3]).max()) < 1e-20


def test_a_huge_token_costs_the_others_no_precision(target):
    x = normal(20, 64)
    x[7] *= 1000
    actual, expected = ffn(target, x, normal(64, 64, seed=2) / 8, normal(64, 64, seed=3) / 8)
    assert_close(target, np.delete(actual, 7, 0), np.delete(expected, 7, 0))


def test_the_quick_activation_is_within_two_in_ten_thousand(base):
    targets = [replace(base, precision="bf16", kernel=kernel) for _, kernel in base.core.choices("bf16")]
    if not any(target.fixed_point for target in targets):
        pytest.skip("only x86 has 16-bit fixed point, and other operands are rounded by more than that")
    x = np.concatenate([np.linspace(-9, 9, 1001), [-1e4, 1e4, -1e15, 1e15, 0]])[:, None]
    for target in targets:
        if target.fixed_point:
            np.testing.assert_allclose(*ffn(target, x, np.eye(1), np.eye(1)), rtol=1e-6, atol=2e-4)
