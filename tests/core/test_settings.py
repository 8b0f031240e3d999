"""An invalid setting fails the command with an error that names the variable."""

import pytest

from tests.support.service import run_command


@pytest.mark.parametrize(
    ("name", "value", "expected_prefix"),
    [
        (
            "alow_networks",
            "10.0.0.0/8",
            "CAPTIOND_ALOW_NETWORKS is not a setting. Did you mean CAPTIOND_ALLOW_NETWORKS?",
        ),
        ("allow_networks", "10.0.0.0/8, intranet", "CAPTIOND_ALLOW_NETWORKS: 'intranet'"),
        ("threads", "0", "CAPTIOND_THREADS: "),
        ("api_key", "a secret", "CAPTIOND_API_KEY: "),
        ("database_url", "mysql://user:secret@host/db", "CAPTIOND_DATABASE_URL must be"),
        ("broker_url", "amqp://user:secret@host", "CAPTIOND_BROKER_URL must be"),
        ("database_url", "postgresql://user:a@secret@host/db", "CAPTIOND_DATABASE_URL must be"),
        ("broker_url", "redis://:secret/b@host:6379/0", "CAPTIOND_BROKER_URL must be"),
        ("cors_origins", "shop.example", "CAPTIOND_CORS_ORIGINS: 'shop.example' should be"),
        ("public_url", "captions.example", "CAPTIOND_PUBLIC_URL: "),
        ("retention_days", "0", "CAPTIOND_RETENTION_DAYS: "),
        ("sentry_dsn", "secret", "CAPTIOND_SENTRY_DSN must be"),
        ("storage_url", "gs://bucket", "CAPTIOND_STORAGE_URL must be"),
        ("storage_url", "s3://KEY:a/secret@bucket/x", "CAPTIOND_STORAGE_URL: remove the cred"),
        ("folder_roots", "/a,s3://KEY:secret@bucket", "CAPTIOND_FOLDER_ROOTS: remove the cred"),
        ("public_url", "https://ann:secret@a.example", "CAPTIOND_PUBLIC_URL: remove the cred"),
    ],
)
def test_invalid_setting_error_names_variable_and_omits_secrets(
    tmp_path, name, value, expected_prefix
):
    result = run_command("migrate", home=tmp_path, **{name: value})
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: {expected_prefix}")
    assert "secret" not in result.stderr


def test_s3_endpoint_without_scheme_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:8333")
    result = run_command("migrate", home=tmp_path, storage_url="s3://bucket")
    assert result.stderr.startswith("Error: An AWS_ variable is invalid")
