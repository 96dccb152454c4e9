//! The object store. Whatever goes in is encrypted, and whatever comes out is verified.
//!
//! An object is a run of chunks, each sealed with ChaCha20-Poly1305 under a key of that object's
//! own. A chunk's nonce is its number, and only the last chunk is short, so none can be moved,
//! repeated or cut off unnoticed.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ClientConfigKey, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::StreamReader;
use warren_model::{Code, Error, Result, random_bytes};
use warren_node::{Explain, blocking};

use crate::derive_key;

pub(crate) const CHUNK_BYTES: usize = 1 << 20;
const TAG_BYTES: usize = 16;
/// S3 takes 10,000 parts, so an object may have 156 GiB.
const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 2;
/// Callers try again by themselves, and a user may be waiting.
const RETRY_TIME: Duration = Duration::from_secs(5);
/// How long a request may wait for its reply to begin or go on. It includes sending one part, so a
/// slow link needs a longer `AWS_READ_TIMEOUT`.
const SILENCE_LIMIT: &str = "60s";
const SILENCE_LIMIT_KEY: AmazonS3ConfigKey =
    AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout);

pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    secret: [u8; 32],
    is_sound: AtomicBool,
}

impl Bucket {
    /// Takes its endpoint and credentials from the `AWS_*` variables.
    pub fn open(url: &str, secret: [u8; 32]) -> anyhow::Result<Self> {
        Self::open_with(AmazonS3Builder::from_env(), url, secret)
    }

    fn open_with(builder: AmazonS3Builder, url: &str, secret: [u8; 32]) -> anyhow::Result<Self> {
        let rest =
            url.strip_prefix("s3://").filter(|rest| !rest.starts_with('/') && !rest.is_empty());
        let rest =
            rest.context("the object store must be given as s3://BUCKET or s3://BUCKET/PREFIX")?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        check_endpoint(&builder)?;
        let store = with_time_limits(builder)
            .with_bucket_name(bucket)
            .build()
            .context("cannot use the object store")?;
        Ok(Self {
            store: Arc::new(store),
            prefix: Path::parse(prefix)?,
            secret,
            is_sound: false.into(),
        })
    }

    pub fn new_key() -> String {
        hex::encode(random_bytes::<16>())
    }

    /// Returns the file's size.
    pub async fn put(&self, key: &str, file: File) -> Result<u64> {
        let (cipher, file) = (self.cipher(key)?, Arc::new(file));
        let bytes = file.metadata().explain()?.len();
        let mut writer = BufWriter::with_capacity(self.store.clone(), self.path(key), PART_BYTES)
            .with_max_concurrency(PARTS_AT_ONCE);
        let writing = async {
            for number in 0..Self::chunks_in(bytes) {
                let (cipher, file) = (cipher.clone(), file.clone());
                let sealed = blocking(move || {
                    let offset = number * CHUNK_BYTES as u64;
                    let mut chunk = vec![0; CHUNK_BYTES.min((bytes - offset) as usize)];
                    file.read_exact_at(&mut chunk, offset).explain()?;
                    let sealing =
                        cipher.seal_in_place_append_tag(nonce(number), Aad::empty(), &mut chunk);
                    sealing.map(|()| chunk).map_err(|error| Code::Internal.because(error))
                });
                writer.put(sealed.await?.into()).await.map_err(|error| self.unavailable(error))?;
            }
            Ok(())
        };
        if let Err(error) = writing.await {
            let _ = writer.abort().await;
            return Err(error);
        }
        writer.shutdown().await.map(|()| bytes).map_err(|error| self.unavailable(error))
    }

    /// How many chunks hold a file of this size.
    pub(crate) fn chunks_in(bytes: u64) -> u64 {
        bytes / CHUNK_BYTES as u64 + 1
    }

    pub async fn get(&self, key: &str, bytes: u64, file: File) -> Result<()> {
        let file = Arc::new(file);
        let write = |chunk: Vec<u8>| {
            let file = file.clone();
            blocking(move || (&*file).write_all(&chunk).explain())
        };
        self.get_chunks(key, bytes, 0..Self::chunks_in(bytes)).await?.try_for_each(write).await
    }

    /// Gives each of these chunks of a file of `bytes`, verified, or else an error.
    pub(crate) async fn get_chunks(
        &self,
        key: &str,
        bytes: u64,
        numbers: Range<u64>,
    ) -> Result<BoxStream<'_, Result<Vec<u8>>>> {
        let damaged = |how| {
            Code::CheckpointDamaged.because(format!(
                "an object in the object store {how}; restore it, or use another checkpoint"
            ))
        };
        let sealed_bytes = bytes + Self::chunks_in(bytes) * TAG_BYTES as u64;
        let offset = move |number: u64| sealed_bytes.min(number * (CHUNK_BYTES + TAG_BYTES) as u64);
        let range = Some(offset(numbers.start)..offset(numbers.end));
        let options = GetOptions::new().with_range(range);
        let object = match self.store.get_opts(&self.path(key), options).await {
            Ok(object) if object.meta.size == sealed_bytes => object,
            Ok(_) => return Err(damaged("has the wrong size")),
            Err(object_store::Error::NotFound { .. }) => return Err(damaged("is missing")),
            Err(error) => return Err(self.unavailable(error)),
        };
        let state = (StreamReader::new(object.into_stream()), self.cipher(key)?, numbers);
        let chunks =
            stream::try_unfold(state, move |(mut reader, cipher, mut numbers)| async move {
                let Some(number) = numbers.next() else { return Ok(None) };
                let mut chunk = vec![0; (offset(number + 1) - offset(number)) as usize];
                reader.read_exact(&mut chunk).await.map_err(|error| self.unavailable(error))?;
                let own_cipher = cipher.clone();
                let opened = blocking(move || {
                    let opened = own_cipher.open_in_place(nonce(number), Aad::empty(), &mut chunk);
                    let length = opened.map_err(|_| damaged("does not decrypt"))?.len();
                    chunk.truncate(length);
                    Ok(chunk)
                });
                Ok(Some((opened.await?, (reader, cipher, numbers))))
            });
        Ok(chunks.boxed())
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        match self.store.delete(&self.path(key)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => deleted.map_err(|error| self.unavailable(error)),
        }
    }

    /// Tests a write, which exposes a wrong bucket or credential.
    pub async fn probe(&self) -> Result<()> {
        let put = self.store.put(&self.path("probe"), Vec::new().into()).await;
        put.map(|_| self.is_sound.store(true, Relaxed)).map_err(|error| self.unavailable(error))
    }

    /// Whether nothing has failed since a probe succeeded.
    pub fn is_sound(&self) -> bool {
        self.is_sound.load(Relaxed)
    }

    /// The cause names the bucket and its address, which are for the operator alone.
    fn unavailable(&self, error: impl Into<io::Error>) -> Error {
        self.is_sound.store(false, Relaxed);
        tracing::warn!(error = %error.into(), "the object store failed");
        Code::StorageUnavailable.because("the object store cannot be reached; try again")
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }

    fn cipher(&self, key: &str) -> Result<Arc<LessSafeKey>> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &derive_key(&self.secret, key));
        Ok(Arc::new(LessSafeKey::new(key.map_err(|error| Code::Internal.because(error))?)))
    }
}

fn with_time_limits(builder: AmazonS3Builder) -> AmazonS3Builder {
    let silence = builder.get_config_value(&SILENCE_LIMIT_KEY).unwrap_or(SILENCE_LIMIT.into());
    builder
        .with_config(SILENCE_LIMIT_KEY, silence)
        // This timeout covers a whole download, so the default would cut off a large one.
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "15m")
        .with_retry(RetryConfig { retry_timeout: RETRY_TIME, ..RetryConfig::default() })
}

/// The S3 client would notice a bad endpoint only at its first request, and may panic then.
fn check_endpoint(builder: &AmazonS3Builder) -> anyhow::Result<()> {
    let allows_http =
        builder.get_config_value(&AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp));
    for key in [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint] {
        let Some(endpoint) = builder.get_config_value(&key) else { continue };
        let url = endpoint.parse().unwrap_or_else(|_| http::Uri::default());
        match url.scheme_str() {
            Some("https") => {}
            Some("http") => ensure!(
                allows_http.as_ref().is_some_and(|word| !["false", "0"].contains(&word.as_str())),
                "AWS_ENDPOINT is plain HTTP; use HTTPS, or set AWS_ALLOW_HTTP=true"
            ),
            _ => anyhow::bail!("AWS_ENDPOINT must be a URL, like https://s3.example.com"),
        }
    }
    Ok(())
}

fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    async fn read(bucket: &Bucket, key: &str, bytes: usize) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        bucket.get(key, bytes as u64, file.reopen().unwrap()).await?;
        Ok(std::fs::read(file).unwrap())
    }

    /// A store that sends `reply` to the first request, and then nothing.
    async fn stalled_store(reply: &'static str) -> Bucket {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        // It is its own proxy, so that one in the environment is not used.
        let builder = AmazonS3Builder::new()
            .with_endpoint(&url)
            .with_proxy_url(url)
            .with_config("aws_read_timeout".parse().unwrap(), "1s")
            .with_allow_http(true)
            .with_skip_signature(true);
        tokio::spawn(async move {
            let (mut client, _) = listener.accept().await.unwrap();
            assert!(client.read(&mut [0; 4096]).await.unwrap() > 0);
            client.write_all(reply.as_bytes()).await.unwrap();
            std::future::pending::<()>().await;
        });
        #[allow(deprecated, reason = "it is the provider that the program uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Bucket::open_with(builder, "s3://bucket", [1; 32]).unwrap()
    }

    #[tokio::test]
    async fn a_request_fails_once_the_store_has_been_silent_for_the_limit() {
        let by_default = with_time_limits(AmazonS3Builder::new());
        assert_eq!(by_default.get_config_value(&SILENCE_LIMIT_KEY).unwrap(), "60s");

        let silent = stalled_store("").await;
        let halfway =
            stalled_store(
"HTTP/1.1 206 Partial Content\r\nETag: a\r\nContent-Range: bytes 0-19/20\r\nContent-Length: 20\r\n\r\nhalf"
).await;
        let upload = silent.put("a", tempfile::tempfile().unwrap());
        let all = async { tokio::join!(upload, silent.delete("a"), read(&halfway, "a", 4)) };
        let (put, deleted, got) = tokio::time::timeout(Duration::from_secs(50), all).await.unwrap();
        for error in [put.unwrap_err(), deleted.unwrap_err(), got.unwrap_err()] {
            assert_eq!(error.code, Code::StorageUnavailable);
        }
    }

    #[tokio::test]
    async fn an_object_comes_back_whole_or_not_at_all() {
        let bucket = Bucket {
            store: Arc::new(InMemory::new()),
            prefix: "p".into(),
            secret: [1; 32],
            is_sound: false.into(),
        };
        for length in [0, 5, CHUNK_BYTES, 2 * CHUNK_BYTES + 1] {
            let (plain, mut file) = (vec![7; length], tempfile::tempfile().unwrap());
            file.write_all(&plain).unwrap();
            assert_eq!(bucket.put("a", file).await, Ok(length as u64));
            assert!(read(&bucket, "a", length).await.unwrap() == plain);

            let sealed = bucket.store.get(&bucket.path("a")).await.unwrap().bytes().await.unwrap();
            assert!(!sealed.starts_with(&[7; 5]));
            let whole_chunks = sealed.len() - length % CHUNK_BYTES - TAG_BYTES;
            for (key, forged) in [("b", sealed.clone()), ("a", sealed.slice(..whole_chunks.max(1)))]
            {
                bucket.store.put(&bucket.path(key), forged.into()).await.unwrap();
                assert_eq!(
                    read(&bucket, key, length).await.unwrap_err().code,
                    Code::CheckpointDamaged
                );
            }
        }
    }
}
