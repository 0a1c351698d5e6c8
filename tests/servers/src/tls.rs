//! A private certificate authority, and a server certificate from it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// The PEM files for a server on loopback.
pub struct Certificates {
    /// The authority's certificate, which a client must trust.
    pub ca: PathBuf,
    /// The server's certificate. It serves as a client's too.
    pub certificate: PathBuf,
    /// The server's private key.
    pub key: PathBuf,
}

impl Certificates {
    /// Writes `ca.crt`, `public.crt` and `private.key` into `folder`. MinIO wants the last two names.
    pub fn create(folder: &Path) -> Self {
        Self::for_host(folder, "127.0.0.1")
    }

    pub(crate) fn for_host(folder: &Path, host: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "kvrack test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let server = CertificateParams::new([host.to_owned()]).unwrap();
        let server = server.signed_by(&key, &authority).unwrap();

        fs::create_dir_all(folder).unwrap();
        let write = |name: &str, pem: String| {
            let path = folder.join(name);
            fs::write(&path, pem).unwrap();
            path
        };
        Self {
            ca: write("ca.crt", authority.pem()),
            certificate: write("public.crt", server.pem()),
            key: write("private.key", key.serialize_pem()),
        }
    }
}
