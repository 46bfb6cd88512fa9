import pika
from django.conf import settings
from shop.models import Link

from looper.django import DaemonCommand


class Command(DaemonCommand):
    help = "Store each link that arrives on a RabbitMQ queue."
    pidfile = "run/linkconsumer.pid"
    stdout = "log/linkconsumer.out"
    stderr = "log/linkconsumer.err"

    def add_arguments(self, parser):
        parser.add_argument("--queue", default="links")

    def handle_daemon(self, *args, **options):
        with pika.BlockingConnection(pika.URLParameters(settings.BROKER_URL)) as broker:
            channel = broker.channel()
            channel.queue_declare(options["queue"], durable=True)
            channel.basic_qos(prefetch_count=10)
            channel.basic_consume(options["queue"], self.store)
            channel.start_consuming()

    def store(self, channel, method, properties, body):
        link, _ = Link.objects.get_or_create(url=body.decode())
        self.stdout.write(f"stored {link.url}")
        channel.basic_ack(method.delivery_tag)  # last, so that an interrupted message comes again
