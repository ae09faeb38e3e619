"""Lists the names of the queues as everybody's accounts: sacctmgr list user|account|association [NAME] [format=...]"""

from moorage.model.errors import quoted
from moorage.slurm import CLUSTER_NAME
from moorage.slurm.machine import machine
from moorage.slurm.options import Given, Options, unsupported
from moorage.slurm.records import partition_name
from moorage.slurm.sacct import Field, format_report
from moorage.slurm.session import caller, print_lines

OPTIONS = Options("--noheader,-n --parsable,-p --parsable2,-P --associations,-s --immediate,-i --readonly,-r")


def main(given: Given, arguments: list[str]) -> None:
    verb, entity, *_ = (word.lower() for word in (*arguments, "", ""))
    if verb not in ("list", "show") or not entity.startswith(("user", "account", "assoc")):
        raise unsupported(
            quoted(" ".join(["sacctmgr", *arguments[:2]])), "queues.yaml has the users' rights and limits"
        )
    words = (word for word in arguments[2:] if word.lower() not in ("where", "withassoc"))
    default_key = "account" if entity.startswith("account") else "user"
    values = {
        name.lower().removesuffix("s") or default_key: value for name, _, value in (w.rpartition("=") for w in words)
    }
    values |= {default_key: values.pop("name")} if "name" in values else {}
    if unknown := values.keys() - {"user", "account", "format"}:
        raise unsupported(f"the filter {quoted(unknown.pop())}")
    fields: dict[str, Field[str]] = {
        "Cluster": Field(10, lambda _: CLUSTER_NAME),
        "Account": Field(10, str),
        "User": Field(10, lambda _: values.get("user") or caller()),
    }
    names = map(partition_name, machine().queues)
    accounts = [name for name in names if name in values.get("account", name).split(",")]
    print_lines(format_report(given, values.get("format", ",".join(fields)), fields, accounts))
