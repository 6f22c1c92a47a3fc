"""Keep credentials and terminal codes out of messages and files."""

import re

from provisioner.errors import BadInput

_VALUE = r"""(?:"[^"\n]{1,500}"|'[^'\n]{1,500}'|\S+)"""
# Patterns and their replacements. They are compiled on first use, which most runs of `provision run` are spared.
_SECRETS = [
    (r"(?<=://)[^/\s]+@", "***@"),
    # A password with a slash or a space that nobody escaped. A port is not one.
    (
        r"(?<=://)(?<!file://)[^/\s:@\[]{0,200}:(?![0-9]{1,5}(?![\w+=]))"
        r"(?:(?!://)[^\s@]){0,2000}(?: [^\s@:/]{1,100})?@(?:[^\s/]{0,200}@)?",
        "***@",
    ),
    # One that starts like a port: there the "host" has no dot, or another host follows the @.
    (
        r"(?<=://)(?!localhost:)[\w%+-]{1,200}:[0-9]{1,5}[^\s@]{1,2000}(?<!\.git)@(?=[\w.:-]{1,200}(/|$|[\s'\"]))",
        "***@",
    ),
    (
        r"(?<=://)[\w.%+-]{1,200}:[0-9]{1,5}[^\s@]{1,2000}@(?=[\w.-]{1,200}(\.[a-z]{2,20}|:[0-9]{1,5})/)",
        "***@",
    ),
    # A URL typed without its scheme.
    (r"(?<![^\s'\"])[\w.-]{1,100}:[^\s/@]{1,2000}@(?=[\w-]{1,63}\.[\w.:-]{1,200}/)", "***@"),
    (r"(://[^/\s]{1,300}(?:/[^/\s]{1,100}){0,3}?(?<!/source)/t/)[^/\s]+", r"\1***"),
    (
        r"(?i)([?&][\w-]{0,40}(?:token|key|secret|password|signature|sig|credential|auth)=)[^&\s'\")]+",
        r"\1***",
    ),
    # HTTP headers, keys of JSON, and options.
    (r"(?i)(authorization['\"]?:\s{0,4}['\"]?(?:bearer|basic|token)\s{1,4})[^\s'\"]+", r"\1***"),
    (
        r"(?i)(\b(?:private|job|deploy|x(?:-\w{1,20}){0,3}?)-(?:token|api-?key|art-api): {0,4})[^\s'\"]+",
        r"\1***",
    ),
    (r"(?i)(['\"][\w-]{0,40}(?:token|secret|password|api[_-]?key)['\"]: {0,4}['\"])[^'\"\n]+", r"\1***"),
    (rf"(?<!\S)(--(?:[a-z]{{1,10}}-)?(?:password|token|api-key)[ =])(?!-){_VALUE}", r"\1***"),
    (
        r"(?m)((?:\bcurl\b[^\n]{0,500}?|^ {0,20})\s(?:-[a-zA-Z]{0,6}u ?|--(?:proxy-)?user[ =]))"
        rf"(?=\S{{0,200}}:){_VALUE}",
        r"\1***",
    ),
    # Tokens that their issuers make recognisable.
    (r"\b(?:gh[opsur]_|github_pat_|glpat-|pypi-Ag)[\w-]{20,}|\bhf_[A-Za-z0-9]{30,}", "***"),
    (r"(\b[A-Z0-9_]{0,40}(?:TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)[A-Z0-9_]{0,40}=)\S+", r"\1***"),
]
_ESCAPES = re.compile(r"\x1b\[[0-?]{0,40}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text)
    return text


def printable(text: str) -> str:
    """Remove credentials, terminal codes, and control characters other than tab and newline."""
    return redact(_CONTROLS.sub("", _ESCAPES.sub("", text)))


def refuse_credentials(url: str) -> None:
    if "://" in url and (redact(url) != url or "?" in url):
        raise BadInput(
            f"a channel's URL holds a credential: {redact(url.partition('?')[0])}",
            cause="credential-in-url",
            evidence="it would be written to the manifest and the lock, which are committed",
            fix="take it out of the URL, and store it with: pixi auth login HOST",
        )
