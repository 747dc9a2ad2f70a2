"""A Llama whose requests fail with the status that their seed names."""

from mstar.errors import RequestError
from mstar.model.llama.model import Llama


class FailingLlama(Llama):
    def prepare(self, request, options):
        if options.seed == 1:
            raise ConnectionResetError
        if options.seed:
            raise RequestError("as asked", options.seed)
        return super().prepare(request, options)
