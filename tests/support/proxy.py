"""A proxy on loopback that speaks HTTP CONNECT and SOCKS5, and only ever connects to loopback."""

import select
import socket
import socketserver
import threading


class Tunnel(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port = self.server_address[1]
        self.greetings = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        greeting = client.recv(4096)
        self.server.greetings.append(greeting)
        if greeting.startswith(b"\5"):
            client.sendall(b"\5\0")
            port, accepted = int.from_bytes(client.recv(4096)[-2:], "big"), b"\5\0\0\1" + bytes(6)
        else:
            port, accepted = int(greeting.split()[1].rpartition(b":")[2]), b"HTTP/1.1 200 OK\r\n\r\n"
        with socket.create_connection(("127.0.0.1", port)) as server:
            client.sendall(accepted)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (server if source is client else client).sendall(data)
