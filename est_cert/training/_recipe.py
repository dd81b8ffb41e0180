"""Training settings."""

from dataclasses import dataclass

import keras
from keras.optimizers import schedules

from est_cert._base.arguments import check_choice, check_count, check_number

_WARM_UP_SHARE = 0.15
# Ovadia et al.'s factors, at epochs 80, 120, 160 and 180 of 200.
_STEP_SHARES, _STEP_FACTORS = (0.4, 0.6, 0.8, 0.9), (1, 0.1, 0.01, 0.001, 0.0005)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults are those of "Can You Trust Your Deep Neural Network?".

    Parameters
    ----------
    epochs : int, default=10
        Passes over the training images.
    batch_size : int, default=64
        Images in each step.
    optimizer : {"sgd", "adam"}, default="sgd"
        Keras's SGD or Adam.
    learning_rate : float, default=0.01
        The schedule's highest rate.
    momentum : float, default=0.9
        Applies to SGD.
    schedule : "inverse_time", "cosine" or "steps", default="inverse_time"
        The rate at step t is learning_rate / (1 + decay t); or it warms up and then falls along a
        cosine; or it drops in the four steps of Ovadia et al.'s CIFAR-10 recipe.
    decay : float, default=0.0001
        Applies to "inverse_time".
    flip : bool, default=False
        Augment with random horizontal flips.
    shift : int, default=0
        Augment with random zero-filled shifts of up to this many pixels.
    adversarial_epsilon : float, default=0.0
        Above 0, half of the loss comes from fast-gradient-sign images this far away, on the images'
        own scale. Lakshminarayanan et al. use 1% of the range: 2.55 for 0 to 255.
    patience : int or None, default=None
        Stop once the validation NLL has not improved for this many epochs, and go back to the best
        epoch's weights. None trains for all the epochs.

    Examples
    --------
    >>> schedule = Recipe(learning_rate=0.1, decay=0.01).make_schedule(steps_per_epoch=50)
    >>> round(float(schedule(100)), 3)
    0.05
    """

    epochs: int = 10
    batch_size: int = 64
    optimizer: str = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.9
    schedule: str = "inverse_time"
    decay: float = 1e-4
    flip: bool = False
    shift: int = 0
    adversarial_epsilon: float = 0.0
    patience: int | None = None

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_count("shift", self.shift, minimum=0)
        if self.patience is not None:
            check_count("patience", self.patience)
        check_choice("optimizer", self.optimizer, ("sgd", "adam"))
        check_choice("schedule", self.schedule, ("inverse_time", "cosine", "steps"))
        check_number("momentum", self.momentum, 0, 1)
        for name in ("learning_rate", "decay", "adversarial_epsilon"):
            check_number(name, getattr(self, name))

    def make_schedule(self, steps_per_epoch: int) -> schedules.LearningRateSchedule:
        """The learning rate, as a function of the step.

        Parameters
        ----------
        steps_per_epoch : int
            The number of batches in an epoch.

        Returns
        -------
        keras.optimizers.schedules.LearningRateSchedule
        """
        n_steps, rate = self.epochs * steps_per_epoch, self.learning_rate
        if self.schedule == "cosine":
            warm_up = max(1, int(_WARM_UP_SHARE * n_steps))
            return schedules.CosineDecay(
                rate / 25, max(1, n_steps - warm_up), warmup_target=rate, warmup_steps=warm_up
            )
        if self.schedule == "steps":
            return schedules.PiecewiseConstantDecay(
                [int(share * n_steps) for share in _STEP_SHARES],
                [rate * factor for factor in _STEP_FACTORS],
            )
        # Keras 3 ignores SGD(decay=...).
        return schedules.InverseTimeDecay(rate, decay_steps=1, decay_rate=self.decay)

    def make_optimizer(
        self, learning_rate: float | schedules.LearningRateSchedule
    ) -> keras.optimizers.Optimizer:
        """A new optimizer of the recipe's kind.

        Parameters
        ----------
        learning_rate : float or LearningRateSchedule
            Such as the result of `make_schedule`.

        Returns
        -------
        keras.optimizers.Optimizer
        """
        if self.optimizer == "adam":
            return keras.optimizers.Adam(learning_rate)
        return keras.optimizers.SGD(learning_rate, momentum=float(self.momentum))
