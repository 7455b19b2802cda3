"""Keys and credentials, which a walk leaves out. A page about them is no secret."""

import re

from statecache.corpus.contents import Document

# Files for programs: what looks like a secret in one of these is not there as an example.
_SETTINGS = (
    r"(?:\.(?:json|ya?ml|toml|ini|cfg|conf|properties|xml|csv|tsv|xls[xm]?|ods|sh|tf|tfvars))?"
)
# reset-password.sh does something with a secret, and is none.
_TASK = r"(?:how|forgot|reset|change|rotate|generate|check|validate)[-_ ]"
_SECRET_WORD = r"(?:secrets?|credentials?|creds|passwords?|(?:access|api)[-_]?keys?)"
_SECRET_NAME = re.compile(
    r"id_(?:rsa|dsa|ecdsa|ed25519)[\w-]*|ssh_host_\w+_key"
    r"|htpasswd|g?shadow|_?netrc|pgpass(?:\.conf)?|kubeconfig|token\.json"
    r"|.*\.(?:env|key|pem|ppk|p8|p12|pfx|jks|tfstate)"
    r"|(?:.*[-_. ])?(?:service[-_]?account|client_secret).*\.json"
    rf"|(?!{_TASK})(?:.*[-_. ])?{_SECRET_WORD}"
    rf"(?:\.(?:dev|local|prod|production|staging|test))?{_SETTINGS}",
    re.DOTALL,
)
_SETTINGS_NAME = re.compile(rf"(?:[^.]*|.*(?=\.)){_SETTINGS}", re.DOTALL)
_LIST_NAME = re.compile(r"(?:.*[-_. ])?(?:secrets|credentials|passwords?|api[-_]?keys?)\.txt")
_SENTENCE = re.compile(r"[a-z] \w{1,20} \w{1,20} \w{1,20}[.?!:,](?:\s|$)")

_BEGIN = r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)? ?-{4,5}"
# An example has one or the other.
_NO_PLACEHOLDER = r"(?!(?i:[a-z]{0,40}(?:x{8}|privatekey|keyhere)))"
_NO_GAP = r"(?![^-]{0,200}(?:\.\.\.|…|[\[<(](?i:snip|redacted|truncated|omitted)))"
# Each begins with fixed text, which is found many times faster than one of several alternatives.
_PRIVATE_KEYS = (
    # PEM, OpenSSH and PGP, also when quoted in code, JSON or mail.
    rf"{_BEGIN}"
    r"(?:\\{1,4}[rn]|[A-Z][\w-]{1,20}: [^\n\\]{0,100}|[\s\\\"'`+,>#*|]){0,200}+"
    rf"{_NO_PLACEHOLDER}[A-Za-z0-9+/]{{20,}}+{_NO_GAP}",
    # With something before each line, as in a comment, a diff or a log.
    rf"{_BEGIN}(?:\n(?!.{{0,100}}--END ).{{0,150}}+){{0,3}}?\n.{{0,100}}?(?<![A-Za-z0-9+])"
    rf"{_NO_PLACEHOLDER}[A-Za-z0-9+/]{{64,76}}+(?=\n){_NO_GAP}",
    r"begin [a-z0-9 ]{0,20}private key(?: block)? ?-{4,5}: \S",  # read as a table
    rf"\A-{{4,5}} ?{_BEGIN}",
    # The same in base64, as Kubernetes keeps it.
    r"LS0tLS1CRUdJTi(?:BQUklWQVRF|BSU0EgUFJJVkFUR|BFQyBQUklWQVRF|BPUEVOU1NIIFBSSVZBVE)[\w+/]{60}",
    r"Private-Lines: \d+\s+[A-Za-z0-9+/]{40}",  # PuTTY
    r"AGE-SECRET-KEY-1[0-9A-Z]{58}",
)
_CREDENTIALS = (
    rf"{_BEGIN}(?:\n|\\n) *\w",
    r"PrivateKey ?= ?[A-Za-z0-9+/]{43}=",  # WireGuard
    r"kty\"?: ?\"?(?:RSA|EC|OKP)\b[^{}]{0,2000}?\bd\"?: ?\"?[\w-]{40}",  # a JSON Web Key
    r"secret[_ ]access[_ ]key\W{1,5}(?!\S{0,33}EXAMPLE)[A-Za-z0-9+/]{40}",
    r"SECRET_ACCESS_KEY\W{1,5}(?!\S{0,33}EXAMPLE)[A-Za-z0-9+/]{40}",
    r"gh[opsu]_(?!x{8})[A-Za-z0-9]{36}\b",
    r"github_pat_\w{82}",
    r"glpat-(?!x{8})[\w-]{20}",
    r"xox[bp]-\d{10}",
    r"sk_live_(?!x{8})[A-Za-z0-9]{24}",
    r"sk-(?:ant|proj)-[\w-]{40}",
)


def is_secret_name(path: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(_name(path)))


def holds_secret(path: str, document: Document) -> bool:
    """An attachment is judged as if it were saved under its name."""
    name = _name(document.attached_as or path)
    if document.attached_as and (name.startswith(".") or is_secret_name(name)):
        return True
    is_list = name.endswith(".txt") and not _SENTENCE.search(document.text)
    if is_list and _LIST_NAME.fullmatch(name):
        return True
    patterns = _PRIVATE_KEYS + (_CREDENTIALS if is_list or _SETTINGS_NAME.fullmatch(name) else ())
    text = f"{document.text}\n{document.metadata}"
    return any(re.search(pattern, text) for pattern in patterns)


def _name(path: str) -> str:
    return path.rpartition("/")[2].lower().removesuffix(".gz")
