"""Give up root for a daemon's user and group."""

import grp
import os
import pwd
import sys
from collections.abc import Iterable
from pathlib import Path

from looper.errors import ConfigError
from looper.hosting.config.settings import Settings

assert sys.platform != "win32"


def look_up(settings: Settings) -> tuple[pwd.struct_passwd, int]:
    """The user and the group id to run as, if this process may change to them."""
    user, group = settings.user or str(os.geteuid()), settings.group
    try:
        account = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        raise ConfigError(f"there is no user {user!r}; create it, or name another") from None
    gid = account.pw_gid
    try:
        if group:
            gid = (grp.getgrgid(int(group)) if group.isdecimal() else grp.getgrnam(group)).gr_gid
    except (KeyError, OverflowError):
        raise ConfigError(f"there is no group {group!r}; create it, or name another") from None
    if os.geteuid() != 0 and (account.pw_uid, gid) != (os.geteuid(), os.getegid()):
        raise ConfigError(f"only root can change to {account.pw_name}:{group or gid}; use sudo")
    return account, gid


def become(settings: Settings, new_files: Iterable[Path]) -> None:
    account, gid = look_up(settings)
    if os.geteuid() != 0:
        return
    for file in new_files:
        os.chown(file, account.pw_uid, gid, follow_symlinks=False)
    # Not left to python-daemon, which either keeps root's other groups or never sets the gid.
    os.initgroups(account.pw_name, gid)
    os.setgid(gid)
    os.setuid(account.pw_uid)
    names = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    os.environ.update(names | dict(settings.env))
    if not os.access(settings.directory, os.R_OK | os.X_OK):
        raise ConfigError(f"{account.pw_name} can't read {settings.directory}; see --directory")
