"""Rewords a message for a Python caller, who has keywords where the command line has flags."""

import re

_SWITCHES = (
    "accelerate|allow-pickle|allow-random-weights|by-class|drop-mismatched|ema|letterbox|resume|save|strict|tune"
)
_WORDS = (
    "none|fp16|ptq|pact|cpu|cuda|gpu|tensorrt|int8|drop|white|black|"
    "classification|binary|multilabel|embedding|detection|segmentation"
)
_NUMBER = r"(?:\d+(?:\.\d+)?|[HWRGB]|FILE|FOLDER|OLD=NEW)"
_FLAG = re.compile(
    rf"""
    (?P<command> `(?:deploykit|pip|torchrun)\ [^`]*` | pip\ install\ [^;]* )  # these are for a shell, and stay
    | (?<![^\s(]) (?P<tick>`)? --
      (?: set\ (?P<setting> [^\s,;`]*[^\s,;`.:] (?<!takes) )
        | (?P<switch> {_SWITCHES} ) (?![\w-])
        | (?P<name> [a-z]+(?:-[a-z]+)* ) (?: \ (?P<word> {_WORDS} )\b | (?P<values> (?:\ {_NUMBER}\b)+ ) )?
      ) (?(tick)`?)
    """,
    re.VERBOSE,
)


def with_keywords(message: str) -> str:
    """Turns `--num-classes 5` into `num_classes=5`, `--quant ptq` into `quant="ptq"`, and so on."""
    reworded = _FLAG.sub(_as_keyword, message)
    return reworded.replace('"]` `set=["', '", "')  # a flag may be repeated, and a keyword may not


def _as_keyword(match: re.Match[str]) -> str:
    if match["command"]:
        return match["command"]
    if match["setting"]:
        return f'`set=["{match["setting"]}"]`'
    keyword = (match["switch"] or match["name"]).replace("-", "_")
    if match["switch"]:
        return f"`{keyword}=True`"
    if match["word"]:
        return f'`{keyword}="{match["word"]}"`'
    values = (match["values"] or "").split()
    if len(values) > 1:
        return f"`{keyword}=({', '.join(values)})`"
    if values == ["OLD=NEW"]:
        return f'`{keyword}="OLD=NEW"`'
    if values:
        return f"`{keyword}={values[0]}`"
    return f"`{keyword}`"
