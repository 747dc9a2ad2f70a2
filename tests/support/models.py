"""A family's model as the conductor has it, with no workers."""

from collections import defaultdict

from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Checkpoint
from mstar.registry import find_family
from tests.support.engines import request_for


def model_in(name, folder):
    family = find_family(name)
    model = family(Checkpoint(folder, random=True), family.settings_type())
    model.capacity = defaultdict(lambda: 2048)
    model.warm_up()
    return model


def tiny_model(name, folder):
    find_family(name).write_configs(Checkpoint(folder, random=True), tiny=True)
    return model_in(name, folder)


def prepared(model, *parts, **rest):
    request = request_for(*parts, **rest)
    return model.prepare(request, convert(request.options, model.options_type, BadRequest))
