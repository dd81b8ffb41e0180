"""Mean-field Gaussian layers, trained with Flipout.

TensorFlow Probability's own layers don't train under Keras 3, so these use ``keras.ops``.
"""

import math
from typing import Any

import keras
from keras import ops

from est_cert._base.arguments import check_count, check_number

Tensor = Any

# The posterior's first standard deviation, times sqrt(fan-in): noise that starts at a few
# per cent of a layer's output variance, whatever its size.
_INITIAL_NOISE = 0.25


class FlipoutLayer(keras.layers.Layer):
    """A layer whose kernel has the posterior N(kernel, softplus(rho)^2); its bias is a point.

    In training, each row gets its own weight noise (Wen et al., "Flipout: Efficient
    Pseudo-Independent Weight Perturbations on Mini-Batches"), and KL(posterior, prior) /
    train_size is added to the loss. Otherwise the layer uses the posterior mean:
    `est_cert.methods.VariationalModel` samples it.
    """

    _sizes: tuple[str, ...]  # a subclass's own arguments

    def __init__(
        self,
        *,
        train_size: int,
        activation: Any = None,
        prior_stddev: float = 1.0,
        kernel_initializer: Any = "glorot_uniform",
        seed: int | None = None,
        **layer_options: Any,
    ) -> None:
        super().__init__(**layer_options)
        self.train_size = check_count("train_size", train_size)
        self.prior_stddev = check_number("prior_stddev", prior_stddev, 1e-12)
        self.activation = keras.activations.get(activation)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def _kernel_shape(self, n_inputs: int) -> tuple[int, ...]:
        raise NotImplementedError

    def _apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        raise NotImplementedError

    def build(self, input_shape: tuple[int, ...]) -> None:
        """Make the kernel's mean and spread, and the bias. Keras calls this.

        Parameters
        ----------
        input_shape : tuple
            Only its last entry is used.
        """
        shape = self._kernel_shape(input_shape[-1])
        stddev = _INITIAL_NOISE / math.sqrt(math.prod(shape[:-1]))
        initial_rho = keras.initializers.Constant(math.log(math.expm1(stddev)))
        # No autocast: the KL term sums over every weight, which would overflow float16.
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel", autocast=False)
        self.rho = self.add_weight(shape, initial_rho, name="rho", autocast=False)
        self.bias = self.add_weight(shape[-1:], "zeros", name="bias")

    @property
    def stddev(self) -> Tensor:
        """The posterior's standard deviation, in the kernel's shape."""
        return ops.softplus(self.rho)

    def kl_divergence(self) -> Tensor:
        """KL(posterior, N(0, prior_stddev^2)) in nats, summed over the kernel.

        Returns
        -------
        scalar tensor
        """
        spread, mean = self.stddev / self.prior_stddev, self.kernel / self.prior_stddev
        return ops.sum((ops.square(spread) + ops.square(mean) - 1) / 2 - ops.log(spread))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Apply the layer, and add the KL term to the loss.

        Parameters
        ----------
        inputs : tensor
            A batch, channels last.
        training : bool or None, default=None
            If true, each row gets its own weight noise; otherwise the posterior mean is used.

        Returns
        -------
        tensor
        """
        outputs = self._apply(inputs, ops.cast(self.kernel, self.compute_dtype))
        if training:
            noise = ops.cast(self._kernel_noise(self.seed_generator), self.compute_dtype)
            outputs += self._apply(inputs * self._signs(inputs), noise) * self._signs(outputs)
        self.add_loss(self.kl_divergence() / self.train_size)
        return self.activation(outputs + self.bias)

    def call_with_sampled_kernel(self, inputs: Tensor, seed: Tensor) -> Tensor:
        """The output for one draw of the kernel, shared by all rows.

        Parameters
        ----------
        inputs : tensor
            A batch, channels last.
        seed : keras.random.SeedGenerator or tensor
            For the draw.

        Returns
        -------
        tensor
        """
        kernel = ops.cast(self.kernel + self._kernel_noise(seed), self.compute_dtype)
        outputs = self._apply(ops.cast(inputs, self.compute_dtype), kernel)
        return self.activation(outputs + ops.cast(self.bias, self.compute_dtype))

    def _kernel_noise(self, seed: Any) -> Tensor:
        return self.stddev * keras.random.normal(self.rho.shape, dtype=self.rho.dtype, seed=seed)

    def _signs(self, like: Tensor) -> Tensor:
        """A random sign for each row and channel."""
        shape = (ops.shape(like)[0], *[1] * (len(like.shape) - 2), like.shape[-1])
        coins = keras.random.uniform(shape, dtype="float32", seed=self.seed_generator) < 0.5
        return 2 * ops.cast(coins, self.compute_dtype) - 1

    def get_config(self) -> dict[str, Any]:
        """What Keras needs to make it again.

        Returns
        -------
        dict
            The constructor's arguments.
        """
        plain = ("train_size", "prior_stddev", "seed", *self._sizes)
        return super().get_config() | {
            **{name: getattr(self, name) for name in plain},
            "activation": keras.activations.serialize(self.activation),
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
        }


@keras.saving.register_keras_serializable("est_cert")
class FlipoutDense(FlipoutLayer):
    """A variational ``Dense``.

    From Wen et al., "Flipout: Efficient Pseudo-Independent Weight Perturbations on Mini-Batches".
    Outside training it uses the posterior mean: `est_cert.methods.VariationalModel` samples it.

    Parameters
    ----------
    units : int
        The width of the output.
    train_size : int
        The number of training rows, which divides the KL term.
    **options : dict
        ``prior_stddev`` (default 1.0) is the standard deviation of the kernel's zero-mean prior.
        ``activation``, ``kernel_initializer``, ``seed``, ``name`` and ``dtype`` are as in Keras's
        layers.

    Examples
    --------
    >>> FlipoutDense(3, train_size=100)(keras.Input((4,))).shape
    (None, 3)
    """

    _sizes = ("units",)

    def __init__(self, units: int, *, train_size: int, **options: Any) -> None:
        super().__init__(train_size=train_size, **options)
        self.units = check_count("units", units)

    def _kernel_shape(self, n_inputs: int) -> tuple[int, ...]:
        return (n_inputs, self.units)

    def _apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.matmul(inputs, kernel)


@keras.saving.register_keras_serializable("est_cert")
class FlipoutConv2D(FlipoutLayer):
    """A variational ``Conv2D``: square kernels, channels last. It works as `FlipoutDense` does.

    Parameters
    ----------
    filters : int
        The number of output channels.
    kernel_size, strides : int
        In pixels, along both axes. The default stride is 1.
    train_size : int
        The number of training rows, which divides the KL term.
    padding : {"valid", "same"}, default="valid"
        As in ``Conv2D``.
    **options : dict
        ``prior_stddev`` (default 1.0) is the standard deviation of the kernel's zero-mean prior.
        ``activation``, ``kernel_initializer``, ``seed``, ``name`` and ``dtype`` are as in Keras's
        layers.

    Examples
    --------
    >>> FlipoutConv2D(4, 3, train_size=100)(keras.Input((8, 8, 1))).shape
    (None, 6, 6, 4)
    """

    _sizes = ("filters", "kernel_size", "strides", "padding")

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        train_size: int,
        strides: int = 1,
        padding: str = "valid",
        **options: Any,
    ) -> None:
        super().__init__(train_size=train_size, **options)
        self.filters = check_count("filters", filters)
        self.kernel_size = check_count("kernel_size", kernel_size)
        self.strides = strides
        self.padding = padding

    def _kernel_shape(self, n_inputs: int) -> tuple[int, ...]:
        return (self.kernel_size, self.kernel_size, n_inputs, self.filters)

    def _apply(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return ops.conv(inputs, kernel, self.strides, self.padding, data_format="channels_last")
