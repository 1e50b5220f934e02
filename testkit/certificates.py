"""TLS certificates for tests."""

import subprocess

import trustme

from testkit import requirements


def issue_certificates(directory, name="local"):
    """Write a new CA and its certificate for 127.0.0.1, and return the paths as a [tls] table."""
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    paths = {
        setting: directory / f"{name}-{setting}.pem"
        for setting in ("trusted", "certificate", "key")
    }
    authority.cert_pem.write_to_path(paths["trusted"])
    certificate.cert_chain_pems[0].write_to_path(paths["certificate"])
    certificate.private_key_pem.write_to_path(paths["key"])
    return {setting: str(path) for setting, path in paths.items()}


def issue_openssl_certificates(directory, host="127.0.0.1", days=1):
    """As `issue_certificates`, but with OpenSSL's defaults: the CA has no key usage extension."""
    paths = {
        setting: str(directory / f"openssl-{setting}.pem")
        for setting in ("trusted", "certificate", "key")
    }
    (directory / "extensions.cnf").write_text(f"subjectAltName = IP:{host}")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {new_key} -subj /CN=CA -keyout ca.key -out openssl-trusted.pem",
        f"req {new_key} -subj /CN=peer -keyout openssl-key.pem -out peer.csr",
        "x509 -req -in peer.csr -CA openssl-trusted.pem -CAkey ca.key -extfile extensions.cnf "
        f"-days {days} -out openssl-certificate.pem",
    ):
        command = [requirements.require_tool("openssl"), *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return paths
