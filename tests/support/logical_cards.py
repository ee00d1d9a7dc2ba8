"""A plugin under which TensorFlow takes any of Ray's logical GPUs for a card, and computes on the CPU."""

from deployments.engines.tensorflow import TensorFlowEngine
from deployments.machine.devices import Device
from tests.support import toy

ENVIRONMENT = toy.ENVIRONMENT | {"TAGSERVE_PLUGINS": __name__}


class OnLogicalCard(TensorFlowEngine):
    name = "logical"

    def runs(self, manifest, settings, on_gpu):
        return on_gpu and super().runs(manifest, settings, on_gpu)

    def claim(self, device):
        return None

    def load(self, snapshot, device, candidate, folder):
        return super().load(snapshot, Device(device.cores), candidate, folder)


ENGINES = [OnLogicalCard()]
