"""Write `.env`, with fresh secrets, for the docker-compose.yml in the working directory."""

import os
import secrets
import sys
from pathlib import Path

_DEFAULT_ID = 1000  # the UID and GID to use instead of root's


def main() -> None:
    text = f"""\
# The user that captiond runs as, and a directory that is mounted read-only at /photos.
PUID={os.getuid() or _DEFAULT_ID}
PGID={os.getgid() or _DEFAULT_ID}
PHOTOS=./photos

# PostgreSQL reads its password only when its volume is new.
POSTGRES_PASSWORD={secrets.token_hex(24)}
REDIS_PASSWORD={secrets.token_hex(24)}
S3_SECRET_KEY={secrets.token_hex(24)}

# Any setting in docs/configuration.md can be added here.
CAPTIOND_API_KEY=cpd_{secrets.token_hex(24)}
CAPTIOND_METRICS_TOKEN={secrets.token_hex(24)}
CAPTIOND_PORT=8000
"""
    try:
        with os.fdopen(os.open(".env", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
    except FileExistsError:
        sys.exit(".env exists and was not changed: it may contain the only copy of your passwords.")
    Path("photos").mkdir(exist_ok=True)  # otherwise Docker creates it, owned by root
    print("Wrote .env. Its CAPTIOND_API_KEY is the admin key.", file=sys.stderr)


if __name__ == "__main__":
    main()
