"""The image's health check: exit 0 if the server in this container is ready. It imports nothing heavy."""

import http.client
import os
import ssl
import sys

host = os.environ["CONVSERVE_HOST"]
address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), int(os.environ["CONVSERVE_PORT"])
if os.environ.get("CONVSERVE_TLS_CERT"):
    # The certificate names the service, not this container's own address, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection: http.client.HTTPConnection = http.client.HTTPSConnection(*address, timeout=4, context=context)
else:
    connection = http.client.HTTPConnection(*address, timeout=4)
try:
    connection.request("GET", "/readyz")
    response = connection.getresponse()
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"no answer on port {connection.port} (CONVSERVE_PORT): {error}")
if response.status != 200:
    sys.exit(f"HTTP {response.status}: {response.read().decode()}")
