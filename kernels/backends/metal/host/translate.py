"""Turn preprocessed Metal into C++.

Every rewrite keeps the number of lines, so a compiler's message points at the line as written.
"""

import json
import re
from collections.abc import Iterator

from .entries import export_kernels
from .source import Edit, Source, blank
from .threadgroup import threadgroup_edits

# A C++ compiler accepts these, and Metal 3.1 does not.
FORBIDDEN = {
    r"\bdouble\b": "'double' is not supported in Metal",
    r"\blong\s+long\b": "'long long' is not supported in Metal: 'long' has 64 bits",
    r"\bif\s+constexpr\b": "'if constexpr' needs C++17, and Metal 3.1 is C++14",
    r"(?:[=(,{;?:]|\breturn)\s*\[(?!\[)": "lambdas are not supported in Metal 3.1",
    r"\b(?:goto|new|virtual|thread_local)\b": "this keyword is not supported in Metal",
    r"\b__typeof(?:__)?\b": "the host build does not support typeof: use decltype",
}

BUILT_IN_TYPE = r"void|(?:bool|half|b?float|u?(?:char|short|int|long))[234]?"
FLOAT_LITERAL = re.compile(
    r"(?<![\w.'])((?:\d[\d']*\.[\d']*|\.\d[\d']*)(?:e[-+]?\d+)?|\d[\d']*e[-+]?\d+)(h|bf)?(?![\w.'])",
    re.I,
)


def translate(expanded: str) -> str:
    source = Source(expanded)
    for pattern, message in FORBIDDEN.items():
        if found := re.search(pattern, source.code):
            raise source.error(found.end() - 1, message)
    # g++ would ignore this attribute.
    if found := re.search(r"(?:\(\(|::|,)\s*_*address_space_*\s*\(", source.text):
        raise source.error(found.end() - 1, "name an address space by its keyword")
    _require_address_spaces(source)

    edits = [*_erase(source), *_constants(source), *_float_literals(source)]
    entries, bodies, kernels = export_kernels(source, edits)
    edits += [*threadgroup_edits(source, bodies), *entries]
    text = source.edited(edits, 0, len(source.text))

    lines = ['#include "host_entry.h"']
    for (file, number), line in zip(source.origins, text.split("\n"), strict=False):
        lines += [f'#line {number} "{file}"', line]
    lines.append(
        f'HOST_EXPORT const char* host_manifest() {{ return R"({json.dumps(kernels)})"; }}'
    )
    return "\n".join(lines) + "\n"


def _require_address_spaces(source: Source) -> None:
    """Refuse `float* p` and `const T& x`: Metal needs to be told which memory they point into."""
    declared = set(re.findall(r"\b(?:struct|class|typename)\s+(\w+)\s*[{,>=]", source.code))
    # If a variable has a type's name, `T * x` may be a product.
    declared -= set(re.findall(rf"\b(?:{BUILT_IN_TYPE}|auto)\b[\s*&]+(\w+)", source.code))
    types = "|".join([BUILT_IN_TYPE, *sorted(declared)])
    pointer = rf"((?:\b\w+\s+)*)\b(?:\w+::)*(?:{types})\b(?:\s+const)?\s*[*&]"
    for match in re.finditer(pointer, source.code):
        if not {"device", "constant", "threadgroup", "thread"} & set(match[1].split()):
            raise source.error(
                match.end() - 1,
                "a pointer or reference needs an address space: "
                "device, constant, threadgroup or thread",
            )


def _erase(source: Source) -> Iterator[Edit]:
    """Remove the attributes, and the keywords that mean nothing on a CPU."""
    keywords = re.finditer(r"\b(?:kernel|device|thread)\b", source.code)
    for start, end in [*source.attribute_lists, *(word.span() for word in keywords)]:
        yield Edit(start, end, blank(source.text[start:end]))


def _constants(source: Source) -> Iterator[Edit]:
    """Make `constant` into `const`, which C++ allows only once in a type."""
    for word in re.finditer(r"\bconst(?:ant)?\b", source.code):
        new = "const"
        for token in source.tokens(word.end()):
            if token.text in ("const", "constant"):
                new = ""
            elif not re.match(r"\w|::|<.*>", token.text, re.S):
                break
        yield Edit(*word.span(), new.ljust(len(word[0])))


def _float_literals(source: Source) -> Iterator[Edit]:
    """Make `0.5` the float that it is in Metal."""
    for match in FLOAT_LITERAL.finditer(source.code):
        kind = {"h": "half", "bf": "bfloat"}.get((match[2] or "").lower())
        yield Edit(*match.span(), f"{kind}({match[1]}f)" if kind else f"{match[1]}f")
