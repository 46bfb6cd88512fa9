import uuid
from typing import ClassVar

from django.db import models
from django.utils import timezone


class Reversed(models.TextField):
    """Stored backwards, so that only Django can read it."""

    def get_prep_value(self, value):
        return value[::-1]

    def from_db_value(self, value, expression, connection):
        if value == "poison":
            raise ValueError("unreadable")
        return value[::-1]


class Owner(models.Model):
    name = models.CharField(max_length=20)


class Note(models.Model):
    text = Reversed(default="hi")
    scheduled_at = models.DateTimeField(null=True, default=timezone.now)
    delivered_at = models.DateTimeField(null=True)


class Parcel(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, db_column="Parcel Id")
    owner = models.ForeignKey(Owner, models.CASCADE)
    label = models.CharField(max_length=20, db_column="la:bel")
    data = models.JSONField(default=dict)
    price = models.DecimalField(max_digits=6, decimal_places=2)
    fragile = models.BooleanField()
    takes = models.DurationField()
    day = models.DateField()
    hour = models.TimeField()
    address = models.GenericIPAddressField()
    send_at = models.DateTimeField(db_column="SendAt")
    sent_at = models.DateTimeField(null=True, db_column="SentAt")

    class Meta:
        db_table = "Parcels"
        ordering: ClassVar = ["owner__name"]


class Customer(Owner):
    class State(models.TextChoices):
        NEW = "n"
        GREETED = "g"

    state = models.CharField(max_length=1, choices=State, default=State.NEW)


class Line(models.Model):
    pk = models.CompositePrimaryKey("owner_id", "code")
    owner = models.ForeignKey(Owner, models.CASCADE)
    code = models.CharField(max_length=5)
    sent = models.BooleanField(default=False)


class Job(models.Model):
    class State(models.IntegerChoices):
        NEW = 1
        AGAIN = 2
        SENDING = 3
        SENT = 4
        FAILED = 5

    name = models.CharField(max_length=20)
    owner = models.ForeignKey(Owner, models.CASCADE, null=True, db_column="OwnedBy")
    priority = models.IntegerField(null=True, db_column="Rank")
    state = models.IntegerField(choices=State, default=State.NEW, db_column="Stage")
    run_at = models.DateTimeField(null=True, default=timezone.now, db_column="RunAt")
    ran_at = models.DateTimeField(null=True, db_column="RanAt")

    class Meta:
        ordering: ClassVar = ["-name"]


class Legacy(models.Model):
    number = models.IntegerField(primary_key=True, db_column="no")
    body = models.CharField(max_length=20)

    class Meta:
        managed = False
        db_table = "legacy"
