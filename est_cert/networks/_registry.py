"""The networks, by name."""

from est_cert.networks._plain import lenet5, mlp, small_cnn, vgg16
from est_cert.networks._resnets import resnet20, resnet50

FACTORIES = {
    factory.__name__: factory for factory in (lenet5, vgg16, resnet50, resnet20, small_cnn, mlp)
}
"""Each network's factory, by the name that ``--network`` takes."""
