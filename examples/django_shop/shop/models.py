from django.db import models
from django.utils import timezone


class Mailing(models.Model):
    recipient = models.EmailField()
    subject = models.CharField(max_length=200)
    scheduled_at = models.DateTimeField(default=timezone.now)
    delivered_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        indexes = (models.Index(fields=["delivered_at", "scheduled_at", "id"], name="mailing_due"),)


class Link(models.Model):
    url = models.URLField(unique=True)
