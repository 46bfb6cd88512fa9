from django.db import migrations

from looper.django import CreateLedger


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (CreateLedger("Mailing"),)
