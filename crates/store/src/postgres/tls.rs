//! TLS as libpq's `sslmode` has it, since that is what a database's URL is written for.

use std::path::Path;
use std::sync::Arc;

use llm_batcher_base::files;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

/// The URL's `sslmode`, `sslrootcert`, `sslcert` and `sslkey`.
#[derive(Debug, Default)]
pub struct Tls {
    pub mode: Option<String>,
    pub root: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl Tls {
    pub fn connector(self) -> Result<(SslMode, MakeRustlsConnect), String> {
        let is_system = self.root.as_deref() == Some("system");
        let name = self.mode.as_deref().unwrap_or(if is_system { "verify-full" } else { "prefer" });
        let mode = match name {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => {
                return Err(
                    "`sslmode` must be disable, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        #[expect(deprecated, reason = "only for lacking post-quantum key exchange")]
        let provider = Arc::new(crypto::ring::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = match self.root.as_deref().filter(|_| !is_system) {
            None if is_system || name.starts_with("verify") => builder
                .with_platform_verifier()
                .map_err(|error| format!("{error}; give `sslrootcert`"))?,
            root => {
                let trusted = root.map(|file| certificates(file, "sslrootcert")).transpose()?;
                let verifier = Verifier { trusted, checks_name: name == "verify-full", algorithms };
                builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
            }
        };
        let mut config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let key = PrivateKeyDer::from_pem_slice(&read(key, "sslkey")?)
                    .map_err(|_| "`sslkey` holds no unencrypted key in PEM")?;
                (builder.with_client_auth_cert(certificates(certificate, "sslcert")?, key))
                    .map_err(|error| format!("`sslcert` and `sslkey` cannot be used ({error})"))?
            }
            _ => return Err("give both `sslcert` and `sslkey`, or neither".into()),
        };
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok((mode, MakeRustlsConnect::new(config)))
    }
}

fn read(file: &str, parameter: &str) -> Result<Vec<u8>, String> {
    files::read(Path::new(file))
        .map_err(|error| format!("the file of `{parameter}` cannot be read ({error})"))
}

fn certificates(file: &str, parameter: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(&read(file, parameter)?).flatten().collect();
    let problem = || format!("the file of `{parameter}` holds no certificate in PEM");
    Some(found).filter(|found| !found.is_empty()).ok_or_else(problem)
}

#[derive(Debug)]
struct Verifier {
    /// Without these, the connection is encrypted but the server is not known.
    trusted: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// OpenSSL still makes certificates of version 1, which rustls cannot read.
    fn is_unchecked(&self, certificate: &CertificateDer<'_>) -> bool {
        self.trusted.is_none() && ParsedCertificate::try_from(certificate).is_err()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trusted) = &self.trusted {
            let (parsed, mut roots) = (certificate.try_into()?, RootCertStore::empty());
            // A self-signed one is its own root, which rustls would refuse.
            if !trusted.contains(certificate) {
                roots.add_parsable_certificates(trusted.iter().cloned());
                let all = self.algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, all)?;
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.is_unchecked(certificate) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.is_unchecked(certificate) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
