"""Ansible's `--limit` patterns."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from provision.config.inventory.names import is_ip
from provision.shared.errors import InputError
from provision.shared.text import did_you_mean

_SUBSCRIPT = re.compile(r"(.+)\[(?:(-?[0-9]{1,9})|([0-9]{0,9})[:-]([0-9]{0,9}))\]")
_LIST_HINT = "`gpufab inventory` lists the hosts and groups."

Groups = Mapping[str, Sequence[str]]


def matching(pattern: str, groups: Groups) -> set[str]:
    """The hosts that match. Unions apply first, then intersections, then exclusions, whatever the written order."""
    terms = _split_terms(pattern)
    if not terms:  # `--limit "$UNSET"` must not mean every node
        raise InputError("the host pattern is empty", "Name hosts or groups, or write `all`.")
    all_hosts = set(groups["all"])

    def match(term: str) -> Sequence[str]:
        if term in all_hosts and term not in groups:  # a pattern may list thousands of names
            return [term]
        return _match_term(term, groups)

    unions = [term for term in terms if term[0] not in "&!"] or ["all"]
    hosts = {host for term in unions for host in match(term)}
    for term in terms:
        if term[0] == "&":
            hosts.intersection_update(match(term[1:]))
        elif term[0] == "!":
            hosts.difference_update(match(term[1:]))
    if not hosts:
        raise InputError(f"no host matches {pattern!r}", _LIST_HINT)
    return hosts


def _split_terms(pattern: str) -> list[str]:
    terms = []
    for part in map(str.strip, pattern.split(",")):
        if is_ip(part.lstrip("&!")) or ("," in pattern and part.lstrip("&!").startswith("~")):
            terms.append(part)
        else:
            terms += re.findall(r"(?:\[[^\]]*\]|\(\?:|[^\s:])+", part)
    return terms


def _match_term(term: str, groups: Groups) -> list[str]:
    subscript = None if term.startswith("~") else _SUBSCRIPT.fullmatch(term)
    if not subscript:
        return _match_name(term, groups)
    hosts = _match_name(subscript[1], groups)
    if subscript[2]:
        index = int(subscript[2])
        return [hosts[index]] if -len(hosts) <= index < len(hosts) else []
    start = int(subscript[3] or 0)
    stop = int(subscript[4]) + 1 if subscript[4] else None  # Ansible's ranges include their end
    return hosts[start:stop]


def _match_name(term: str, groups: Groups) -> list[str]:
    try:
        regex = re.compile(term[1:] if term.startswith("~") else fnmatch.translate(term))
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{term!r} is not a regular expression: {error}", "Correct it, or use `*`.") from None
    is_wildcard = bool(re.search(r"^~|[*?\[]", term))
    names = list(filter(regex.match, groups))
    hosts = [host for name in names for host in groups[name]]
    if is_wildcard or not names or "." in term:
        hosts += filter(regex.match, groups["all"])
    if not (is_wildcard or names or hosts):
        # Ansible only warns, so there a typo in `!node3` changes the node that it was meant to exclude.
        suggestion = did_you_mean(term, [*groups, *groups["all"]])
        raise InputError(f"no host or group is named {term!r}", f"{suggestion} {_LIST_HINT}".lstrip())
    return list(dict.fromkeys(hosts))
