"""A real directory server on loopback."""

import os
import shutil
import socket
import subprocess

from tests.support import eventually, free_port, require

PEOPLE = r"""
dn: dc=example,dc=org
objectClass: dcObject
objectClass: organization
o: example

dn: uid=user1,dc=example,dc=org
objectClass: account
objectClass: extensibleObject
memberOf: cn=ops,ou=groups,dc=example,dc=org
memberOf: CN=dev,OU=groups,DC=example,DC=org
memberOf: cn=a\, b,ou=groups,dc=example,dc=org
ou: plain

dn: uid=root,dc=example,dc=org
objectClass: account
objectClass: extensibleObject
memberOf: cn=ops,ou=groups,dc=example,dc=org
"""
SERVER = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
modulepath /usr/lib/ldap
moduleload back_mdb
moduleload memberof
referral ldap://127.0.0.1:1
TLSCertificateFile certificate.pem
TLSCertificateKeyFile key.pem
database mdb
directory .
suffix dc=example,dc=org
rootdn cn=admin,dc=example,dc=org
rootpw right-password
"""


class Slapd:
    """One that is not started yet."""

    def __init__(self, folder):
        self._program = shutil.which("slapd", path=f"{os.environ['PATH']}:/usr/sbin")
        require(self._program and shutil.which("openssl"), "Debian's slapd and openssl")
        self._folder, self._process = folder, None
        self.port, self.secure_port, self.certificate = free_port(), free_port(), folder / "certificate.pem"
        (folder / "slapd.conf").write_text(SERVER)
        certify = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=localhost"
        subprocess.run(["openssl", *certify.split()], cwd=folder, check=True, capture_output=True)
        adding = [self._program, "-T", "add", "-f", "slapd.conf"]
        subprocess.run(adding, input=PEOPLE, text=True, cwd=folder, check=True)

    def start(self):
        addresses = f"ldap://127.0.0.1:{self.port} ldaps://127.0.0.1:{self.secure_port}"
        words = [self._program, "-d", "0", "-f", "slapd.conf", "-h", addresses]
        self._process = subprocess.Popen(words, cwd=self._folder)
        eventually(lambda: socket.create_connection(("127.0.0.1", self.secure_port)), not_yet=(OSError,)).close()
        return self

    def close(self):
        if self._process:
            self._process.terminate()
            self._process.wait()

    def write_settings(self, folder, **changes):
        settings = {
            "Host": "127.0.0.1",
            "Port": self.port,
            "BaseDN": "dc=example,dc=org",
            "Filter": "(&(uid=%s))",
            "GroupAttr": "memberOf",
            "ReturnAttr": "memberOf",
            "BindUser": "cn=admin,dc=example,dc=org",
            "BindPassword": "right-password",
            "SSL": "false",
        }
        for name, value in (settings | changes).items():
            if value is not None:
                (folder / name).write_text(f"{value}\n")
        return str(folder)
