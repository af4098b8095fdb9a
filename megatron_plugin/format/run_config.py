"""The `run_config.yaml` that Megatron and Bridge save with a checkpoint."""

import functools

import yaml

MAX_BYTES = 16 << 20
MAX_DEPTH = 100


@functools.lru_cache(maxsize=1)  # the checkpoints of one job have the same file
def why_unparsable(content: bytes) -> str | None:
    """None if it is one YAML mapping.

    It follows the parser's events and builds no tree. libyaml's parser is fast and does not recurse,
    whereas building a deep tree would overflow the C stack.
    """
    depth, roots, anchors = 0, list[type](), set[str]()
    try:
        for event in yaml.parse(content, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif isinstance(event, yaml.NodeEvent):
                if event.anchor:
                    if isinstance(event, yaml.AliasEvent) != (event.anchor in anchors):
                        return "an anchor is missing or repeated"
                    anchors.add(event.anchor)
                if not depth:
                    roots.append(type(event))
                depth += isinstance(event, yaml.CollectionStartEvent)
                if depth > MAX_DEPTH:
                    return f"it is nested beyond the limit of {MAX_DEPTH} levels"
    except (yaml.YAMLError, UnicodeError) as error:
        return f"it is not YAML ({' '.join(str(error).split())[:200]})"
    return None if roots == [yaml.MappingStartEvent] else "it is not one mapping"
