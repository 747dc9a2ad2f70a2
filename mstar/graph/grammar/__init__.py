"""The grammars that hold a reply to a format, or to the form of tool calls."""
