"""A throwaway RabbitMQ node, with its own ports, directories and epmd."""

import contextlib
import os
import signal
import subprocess

import pika

from tests.servers import free_port, program
from tests.support import eventually


@contextlib.contextmanager
def broker(home):
    """Yields the node's URL."""
    # Debian's /usr/sbin wrapper would switch to the system's user and directories.
    server, epmd = program("rabbitmq-server", "/usr/lib/rabbitmq/bin"), program("epmd")
    port, epmd_port = free_port(), free_port()
    (home / "plugins").write_text("[].")
    (home / "env.conf").touch()
    (home / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
    )
    env = {
        "PATH": os.environ["PATH"],
        "HOME": home,
        "LANG": "C.UTF-8",
        "ERL_EPMD_PORT": epmd_port,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODENAME": f"looper{port}@localhost",
        "RABBITMQ_DIST_PORT": free_port(),
        "RABBITMQ_CONF_ENV_FILE": home / "env.conf",
        "RABBITMQ_CONFIG_FILE": home / "rabbitmq.conf",
        "RABBITMQ_ADVANCED_CONFIG_FILE": home / "advanced.config",
        "RABBITMQ_ENABLED_PLUGINS_FILE": home / "plugins",
        "RABBITMQ_MNESIA_BASE": home / "data",
        "RABBITMQ_LOG_BASE": home / "logs",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1:1 +sbwt none -start_epmd false",
    }
    env = {name: str(value) for name, value in env.items()}
    url = f"amqp://guest:guest@127.0.0.1:{port}/"

    with open(home / "output", "wb") as output, contextlib.ExitStack() as stack:
        for command in ([epmd, "-port", str(epmd_port)], [server]):
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, env=env, cwd=home, process_group=0, **options)
            stack.callback(_end, process)

        def accepts():
            assert process.poll() is None, (home / "output").read_text()
            with contextlib.suppress(pika.exceptions.AMQPError):
                pika.BlockingConnection(pika.URLParameters(url)).close()
                return True

        eventually(accepts, 120)
        yield url


def _end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
