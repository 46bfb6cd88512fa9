from django.core.mail import send_mail
from django.db import transaction

from looper import offload, task
from looper.django import database
from shop.models import Mailing


@task
def welcome(address):
    send_mail("Welcome", "", "shop@example.com", [address])


@transaction.atomic
def sign_up(address):
    Mailing.objects.create(recipient=address, subject="This week's offers")
    offload(database(), welcome, args=[address])
