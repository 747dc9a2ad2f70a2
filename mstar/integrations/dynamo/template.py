"""The chat template for the frontend, which renders and tokenizes chats by itself."""

import itertools
import json

from mstar.api.openai.messages import ROLE_ALIASES
from mstar.graph import Model
from mstar.processing.tokenizer import ESCAPE, Tokenizer

# Unless a template's source has that word, the frontend writes thoughts into the content itself.
_ESCAPING = """{# reasoning_content #}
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
_ROLES = """
{%- set aliases = ALIASES %}
{%- if messages | selectattr("role", "in", aliases) | list %}
  {%- set renamed = namespace(turns=[]) %}
  {%- for turn in messages %}
    {%- set renamed.turns = renamed.turns + [dict(turn, role=aliases[turn.role] or turn.role)] %}
  {%- endfor %}
  {%- set messages = renamed.turns %}
{%- endif %}""".replace("ALIASES", json.dumps(ROLE_ALIASES))
# For a template that has a mark for pictures only, which the model also uses for videos.
_VIDEOS_AS_PICTURES = """
{%- set marked = namespace(turns=[], parts=[]) %}
{%- for turn in messages %}
  {%- if turn.content and turn.content is not string %}
    {%- set marked.parts = [] %}
    {%- for part in turn.content %}
      {%- set marked.parts = marked.parts + [{"type": "image"} if part.type == "video" else part] %}
    {%- endfor %}
    {%- set marked.turns = marked.turns + [dict(turn, content=marked.parts)] %}
  {%- else %}
    {%- set marked.turns = marked.turns + [turn] %}
  {%- endif %}
{%- endfor %}
{%- set messages = marked.turns %}"""


def chat_template(model: Model) -> str | None:
    """The model's own, after Jinja that does to the messages what our other frontends do."""
    if not (template := model.tokenizer.chat_template):
        return None
    marks = model.placeholders
    shares_mark = "video" in marks and marks["video"] == marks.get("image")
    text = template if isinstance(template, str) else template["default"]
    return _ROLES + _escaping(model.tokenizer) + _VIDEOS_AS_PICTURES * shares_mark + text


def _escaping(tokenizer: Tokenizer) -> str:
    """`Tokenizer.escape` in Jinja, for text that `tokenizer.unescaping_backend` will read."""
    # Grouped by their start, so that a usual chat is searched only a few times.
    groups = itertools.groupby(sorted(tokenizer.control_tokens), lambda token: token[:2])
    listed = json.dumps([[start, list(tokens)] for start, tokens in groups], ensure_ascii=False)
    return _ESCAPING.replace("ESCAPE", ESCAPE).replace("GROUPS", listed)
