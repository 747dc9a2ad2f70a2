"""`Tokenizer.escape` in Jinja, for the frontend, which renders and tokenizes chats by itself."""

import itertools
import json

from mstar.processing.tokenizer import ESCAPE, Tokenizer

# Unless a template's source has that word, the frontend writes thoughts into the content itself.
_PREAMBLE = """{# reasoning_content #}
{%- set mstar = namespace(text=[messages, tools or []] | string, json=none) %}
{%- for start, tokens in GROUPS if start in mstar.text %}
  {%- for token in tokens if token in mstar.text %}
    {%- set escaped = token[:1] ~ "ESCAPE" ~ token[1:] %}
    {%- set json = mstar.json or [messages, tools or []] | tojson %}
    {%- set mstar.json = json | replace((token | tojson)[1:-1], (escaped | tojson)[1:-1]) %}
  {%- endfor %}
{%- endfor %}
{%- if mstar.json %}
  {%- set mstar.json = mstar.json | fromjson %}
  {%- set messages = mstar.json[0] %}
  {%- if tools %}{% set tools = mstar.json[1] %}{% endif %}
{%- endif %}{{ "" }}"""


def escaping_preamble(tokenizer: Tokenizer) -> str:
    """Goes before a chat template whose output `tokenizer.unescaping_backend` will read."""
    # Grouped by their start, so that a usual chat is searched only a few times.
    groups = itertools.groupby(sorted(tokenizer.control_tokens), lambda token: token[:2])
    listed = json.dumps([[start, list(tokens)] for start, tokens in groups], ensure_ascii=False)
    return _PREAMBLE.replace("ESCAPE", ESCAPE).replace("GROUPS", listed)
