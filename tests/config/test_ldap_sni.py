import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from moorage.config.ldap import Directory
from moorage.model.errors import MoorageError


def test_the_servers_name_is_sent_in_the_tls_handshake():
    """Directories behind a shared address, such as Google's, choose their certificate by it."""
    names, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: names.append(name)

    def shake_hands():
        with suppress(ssl.SSLError):  # It has no certificate.
            context.wrap_socket(listener.accept()[0], server_side=True)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(30)
        thread.submit(shake_hands)
        login = {"base": "dc=example", "filter": "(uid=%s)", "bind_user": "reader", "bind_password": "secret"}
        with pytest.raises(MoorageError):
            Directory(host="localhost", port=listener.getsockname()[1], use_tls=True, **login).groups("ada")
    assert names == ["localhost"]
