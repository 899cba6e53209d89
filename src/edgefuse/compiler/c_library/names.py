"""The name of a library, which begins each of its identifiers and is the tag of its struct."""

from __future__ import annotations

import re

from edgefuse.errors import InputError

_LONGEST = 64
_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
public register reinterpret_cast requires restrict return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_OF_THE_SYSTEM = re.compile(
    r"u?int(_fast|_least)?(\d+|ptr|max)|char\d+|pthread(_\w+)?|cl(_\w+)?|[gpu]id|s?size|l{0,2}div"
    r"|blkcnt|blksize|clock|clockid|cnd|cpu_set|dev|epoll|errno|fpos|id|ino|key|linux|locale"
    r"|max_align|mbstate|mode|mtx|nlink|off|ptrdiff|regex|sem|sigset|stack|std|stderr|stdin|stdint"
    r"|stddef|stdio|stdlib|stdout|string|math|thrd|time|timer|timespec|timeval|tm|tss|unix|wchar"
    r"|c|m|OpenCL"
)
"""Those that would give a macro, a type, a function, a header or a library of C or POSIX."""


def check_name(name: object) -> None:
    is_plain = isinstance(name, str) and re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name)
    if not is_plain or not isinstance(name, str) or len(name) > _LONGEST:
        raise InputError(
            f"the name of a library must be a C identifier of at most {_LONGEST} characters, with "
            f"underscores only between letters or digits, not {name!r}"
        )
    if name in _KEYWORDS.split() or _OF_THE_SYSTEM.fullmatch(name):
        raise InputError(f"C or C++ has its own use for the name {name!r}. Choose another")
