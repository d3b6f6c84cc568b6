import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kfac_cli as k
from tests.support import gram, noise


def test_statistics_worked_by_hand():
    patches, grads = [[1, 2], [3, 4]], [[1], [-1]]
    assert_array_equal(k.conv_kfac_update(patches, grads, (1, 1)), [[-1, -1]])
    both = [[1, 10], [1, 20]]
    assert_array_equal(k.grouped_conv_kfac(patches, both, 2), [[2, 0], [0, 50]])
    assert_array_equal(k.grouped_conv_kfac(patches, both, 2, "weight"), [[2], [50]])
    assert_array_equal(k.batchnorm_statistics(patches, 0.5), [[2, 3], [1.5, 1.5]])


def test_small_operations_worked_by_hand():
    assert_array_equal(k.kronecker_product_approx([[1, 2]], [[1], [3]]), [[1, 2], [3, 6]])
    assert_array_equal(k.symmetrize([[1, 2], [4, 3]]), [[1, 3], [3, 3]])
    assert_array_equal(k.diag_matrix([1, 2]), [[1, 0], [0, 2]])
    assert_array_equal(k.clamp_eigenvalues([-1, 2, 9], 0, 5), [0, 2, 5])
    assert_array_equal(k.exponential_moving_average([4], [8], 0.75), [5])
    assert k.exponential_moving_average(4, 8.0, 0.75) == 5.0
    assert k.trace([[1, 2, 3], [4, 5, 6]]) == 6
    assert k.frobenius_norm([[3e200, 4e200]]) == pytest.approx(5e200)
    assert k.frobenius_norm(np.float16([[3e4, 4e4]])) == 5e4
    assert k.condition_number_svd_approx([[2, 0, 0], [0, 8, 0]]) == 4
    assert_allclose(k.eigenvalue_regularization(np.diag([1.0, -1]), 0.5), np.diag([1, 0.5]))


def test_approximate_equality():
    assert k.matrices_approx_equal([[1.0, 1.0]], [[1.5, 1.5]], 0.5)
    assert not k.matrices_approx_equal([[1.0]], [[1.5]], 0.49)
    assert not k.matrices_approx_equal([[1.0]], [1.0], 1)
    assert not k.matrices_approx_equal([[np.nan]], [[np.nan]], 1)


def test_no_samples_give_zeros():
    empty = np.zeros((0, 4))
    assert_array_equal(k.conv_kfac_update(empty, empty[:, :2], 2), np.zeros((2, 4)))
    assert_array_equal(k.grouped_conv_kfac(empty, empty[:, :2], 2), np.zeros((2, 4)))
    assert_array_equal(k.batchnorm_statistics(empty, 1e-5), [np.zeros(4), np.ones(4)])
    assert_array_equal(k.kronecker_factors(empty, empty)[0], np.zeros((4, 4)))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (k.DimensionMismatchError, lambda: k.conv_kfac_update(noise(4, 9), noise(3, 2), 3)),
        (k.DimensionMismatchError, lambda: k.conv_kfac_update(noise(4, 8), noise(4, 2), 3)),
        (k.DimensionMismatchError, lambda: k.grouped_conv_kfac(noise(4, 3), noise(4, 2), 2)),
        (k.DimensionMismatchError, lambda: k.symmetrize(noise(2, 3))),
        (k.DimensionMismatchError, lambda: k.exponential_moving_average([1], [1, 2], 0.5)),
        (k.InvalidParameterError, lambda: k.grouped_conv_kfac(noise(4, 2), noise(4, 2), 0)),
        (k.InvalidParameterError, lambda: k.conv_kfac_update(noise(4, 9), noise(4, 2), (0, 3))),
        (k.InvalidParameterError, lambda: k.batchnorm_statistics(noise(4, 2), -1)),
        (k.InvalidParameterError, lambda: k.batchnorm_statistics([[np.inf]], 0)),
        (k.InvalidParameterError, lambda: k.exponential_moving_average(1, 2, 1.5)),
        (k.InvalidParameterError, lambda: k.clamp_eigenvalues([1], 2, 1)),
        (k.InvalidParameterError, lambda: k.trace([[1j]])),
        (k.InvalidParameterError, lambda: k.precondition([[1]], [[1]], [[1]], damping_mode="x")),
    ],
)
def test_errors_are_typed(error, call):
    with pytest.raises(error) as caught:
        call()
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_keep_the_type_and_never_touch_the_arguments(dtype):
    m, v = gram(4, dtype=dtype), noise(4, dtype=dtype)
    m.flags.writeable = v.flags.writeable = False
    for result in (
        k.conv_kfac_update(m, m, 2),
        k.grouped_conv_kfac(m, m, 2),
        *k.batchnorm_statistics(m, 0),
        *k.kronecker_factors(m, m, bias=True),
        k.precondition(m, m, m, damping=0.1),
        k.eigenvalue_regularization(m, 0),
        k.eigenvalue_regularization(m, 1),
        k.clamp_eigenvalues(v, 0, 1),
        k.symmetrize(m),
        k.exponential_moving_average(m, m, 0.5),
    ):
        assert result.dtype == dtype
        assert not np.shares_memory(result, m)


def test_a_floor_that_rounding_moves_is_warned_of():
    with pytest.warns(UserWarning, match="raised the floor"):
        k.eigenvalue_regularization(np.diag([1e12, 0]), 1e-8)


def test_every_public_name_is_documented():
    assert all(inspect.getdoc(getattr(k, name)) for name in k.__all__)
    assert not hasattr(k, "narrow")


def test_a_masked_array_is_refused():
    masked = np.ma.masked_greater(np.diag([1.0, 1e9]), 10)
    with pytest.raises(k.InvalidParameterError, match="masked"):
        k.trace(masked)
