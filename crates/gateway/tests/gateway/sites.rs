//! The mock internet: every site shares one address, and keeps a record of what reached it.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::world::read_through;

pub(crate) const ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// Greets first, as SSH does, and then echoes.
pub(crate) const GREETER: u16 = 2222;
/// Greets, and never closes its side.
pub(crate) const CLINGER: u16 = 2223;
pub(crate) const ECHO: u16 = 7000;
pub(crate) const TLS_ECHO: u16 = 7001;
pub(crate) const PROXY: u16 = 3128;
pub(crate) const BIG_MIB: usize = 128;

type Record = Arc<Mutex<Vec<String>>>;
type Body = UnsyncBoxBody<Bytes, io::Error>;

pub(crate) struct Sites {
    pub root: CertificateDer<'static>,
    seen: Record,
}

impl Sites {
    pub(crate) async fn start() -> Self {
        let (root, tls) = certificates();
        let seen = Record::default();
        for port in [80, 443, 8080, 8443, GREETER, CLINGER, ECHO, TLS_ECHO, PROXY] {
            let listener = TcpListener::bind((ADDRESS, port)).await.unwrap();
            let (tls, seen) = (tls.clone(), seen.clone());
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(serve(port, stream, tls.clone(), seen.clone()));
                }
            });
        }
        Self { root, seen }
    }

    /// "HOST PATH AUTHORIZATION" for each request since the last call.
    pub(crate) fn take_seen(&self) -> Vec<String> {
        std::mem::take(&mut self.seen.lock())
    }
}

#[allow(deprecated, reason = "ring is the provider that the workspace builds")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates() -> (CertificateDer<'static>, TlsAcceptor) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "Mock root");
    let root = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf =
        CertificateParams::new(["*.example.com".into()]).unwrap().signed_by(&key, &root).unwrap();
    std::fs::write("/run/root.pem", root.pem()).unwrap();
    std::fs::write("/run/site.pem", leaf.pem() + &key.serialize_pem()).unwrap();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let mut config = config.with_single_cert(vec![leaf.into()], key).unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    (root.der().clone(), Arc::new(config).into())
}

async fn serve(port: u16, mut stream: TcpStream, tls: TlsAcceptor, seen: Record) -> io::Result<()> {
    stream.set_nodelay(true)?;
    match port {
        80 | 8080 => serve_http(stream, seen).await,
        443 | 8443 => serve_http(tls.accept(stream).await?, seen).await,
        ECHO => echo(stream).await,
        TLS_ECHO => echo(tls.accept(stream).await?).await,
        GREETER => {
            stream.write_all(b"SSH-2.0-mock\r\n").await?;
            echo(stream).await
        }
        CLINGER => {
            stream.write_all(b"hello\r\n").await?;
            std::future::pending().await
        }
        _ => {
            let head = read_through(&mut stream, "\r\n\r\n").await;
            let (_, port) = head.split(' ').nth(1).unwrap().split_once(':').unwrap();
            let mut site = TcpStream::connect((ADDRESS, port.parse().unwrap())).await?;
            seen.lock().push(head);
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            tokio::io::copy_bidirectional(&mut stream, &mut site).await.map(drop)
        }
    }
}

async fn echo(stream: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    tokio::io::copy(&mut reader, &mut writer).await?;
    writer.shutdown().await
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    seen: Record,
) -> io::Result<()> {
    let service = service_fn(move |request| respond(request, seen.clone()));
    let builder = auto::Builder::new(TokioExecutor::new());
    builder
        .serve_connection_with_upgrades(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(io::Error::other).boxed_unsync()
}

/// Pauses before each frame, so that they travel apart.
fn paced(frames: impl IntoIterator<Item = io::Result<Frame<Bytes>>>) -> Body {
    let pause = |frame| async {
        tokio::time::sleep(Duration::from_millis(2)).await;
        frame
    };
    StreamBody::new(stream::iter(Vec::from_iter(frames)).then(pause)).boxed_unsync()
}

fn data(bytes: impl Into<Bytes>) -> io::Result<Frame<Bytes>> {
    Ok(Frame::data(bytes.into()))
}

async fn respond(request: Request<Incoming>, seen: Record) -> http::Result<Response<Body>> {
    let header = |name| {
        let values = request.headers().get_all(name).iter().map(|value| value.to_str().unwrap());
        values.collect::<Vec<_>>().join(",")
    };
    let host = request.uri().authority().map_or_else(|| header("host"), ToString::to_string);
    let (path, credential) = (request.uri().path().to_owned(), header("authorization"));
    seen.lock().push(format!("{host} {path} {credential}").trim().into());

    let reply = Response::builder().header("x-echo", &credential);
    match path.as_str() {
        "/echo" => reply.body(whole(credential)),
        "/split" => reply.body(paced(credential.bytes().map(|byte| data(vec![byte])))),
        "/gzip" if request.method() == "HEAD" => {
            reply.header("content-encoding", "gzip").body(whole(""))
        }
        "/gzip" => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(credential.as_bytes()).unwrap();
            reply.header("content-encoding", "gzip").body(whole(encoder.finish().unwrap()))
        }
        "/brotli" => reply.header("content-encoding", "br").body(whole(credential)),
        "/partial" => reply.status(206).body(whole(credential[..12].to_owned())),
        "/asked" => reply.body(whole(
            ["range", "accept-encoding", "upgrade", "x-http-method-override"].map(header).join("|"),
        )),
        "/trailers" => {
            let trailers =
                HeaderMap::from_iter([("x-late".parse().unwrap(), credential.parse().unwrap())]);
            reply
                .header("trailer", "x-late")
                .body(paced([data("body\n"), Ok(Frame::trailers(trailers))]))
        }
        "/mirror" => {
            let reply = reply.header("content-type", header("content-type"));
            reply.body(request.into_body().map_err(io::Error::other).boxed_unsync())
        }
        "/cut" => reply.body(paced([data("some\n"), Err(io::Error::other("cut"))])),
        "/events" => {
            let frames = stream::iter([data("data: first\n\n")]).chain(stream::pending());
            reply.body(StreamBody::new(frames).boxed_unsync())
        }
        "/big" => {
            let frames = stream::repeat(Bytes::from(vec![b'x'; 1 << 20])).take(BIG_MIB).map(data);
            reply.body(StreamBody::new(frames).boxed_unsync())
        }
        "/close" => reply.header("connection", "close").body(whole("closed")),
        "/redirect" => {
            reply.status(302).header("location", "https://other.example.com/").body(whole(""))
        }
        "/websocket" => {
            tokio::spawn(websocket(request, credential));
            reply
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", "websocket")
                .body(whole(""))
        }
        _ => {
            let greeting = format!("hello {:?}", request.version());
            // HTTP/2 resets a stream that is answered unread, and curl takes that for a failure.
            let _ = request.into_body().collect().await;
            reply.body(whole(greeting))
        }
    }
}

/// Answers each empty message with one that holds the credential.
async fn websocket(request: Request<Incoming>, credential: String) -> io::Result<()> {
    let mut stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
    loop {
        stream.read_exact(&mut [0; 6]).await?;
        stream
            .write_all(&[&[0x81, credential.len() as u8 + 1], credential.as_bytes(), b"."].concat())
            .await?;
        stream.flush().await?;
    }
}

/// A guest's TLS client that trusts the certificate in `roots`.
pub(crate) async fn tls_client<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    roots: &str,
    protocols: Vec<Vec<u8>>,
    record_size: Option<usize>,
) -> tokio_rustls::client::TlsStream<S> {
    let mut store = rustls::RootCertStore::empty();
    store.add(CertificateDer::from_pem_file(roots).unwrap()).unwrap();
    let mut config = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(store)
        .with_no_client_auth();
    (config.alpn_protocols, config.max_fragment_size) = (protocols, record_size);
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    connector.connect("api.example.com".try_into().unwrap(), stream).await.unwrap()
}
