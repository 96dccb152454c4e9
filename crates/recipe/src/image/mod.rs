//! Container images, from a registry or an uploaded archive, as one verified tar stream.
//!
//! Opening an image reads only its manifest and config, so a cached one costs no download.

mod credentials;
mod flatten;
mod http;
mod manifest;
mod reference;
mod registry;

use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use warren_model::Result;

pub use self::credentials::{Credentials, docker_credentials};
use self::flatten::{Flattened, Layer};
use self::manifest::{Configuration, MAX_DOCUMENT_BYTES, Manifest, parse};
pub(crate) use self::manifest::{digits, verify};
pub use self::reference::Reference;
use self::registry::Registry;
use crate::context::Context;
use crate::streams::{ByteStream, Sha256, Slice, about, blocking, invalid, produce, too_large};
use crate::{Config, Event};

/// Docker itself stops at 127.
const MAX_LAYERS: usize = 256;
const MAX_INDEX_DEPTH: usize = 4;

pub(crate) struct Image {
    pub config: Config,
    /// The digests of the uncompressed layers, which fully determine the image's files.
    pub diff_ids: Vec<String>,
    source: Source,
    layers: Vec<Blob>,
}

enum Source {
    Registry(Box<Registry>),
    Archive(Context),
}

enum Blob {
    Described(manifest::Descriptor),
    /// A layer in a `docker save` archive, which only its diff id verifies.
    Named(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

impl Image {
    pub(crate) async fn pull(
        reference: &Reference,
        platform: &str,
        credentials: Option<Credentials>,
        rule: crate::AddressRule,
    ) -> Result<Self> {
        let mut registry = Registry::new(reference.clone(), credentials, rule);
        let top = registry.document("manifests", &reference.version).await?;
        if reference.version.contains(':') {
            verify("its manifest", &reference.version, &Sha256::of(&top))?;
        }
        Self::descend(Source::Registry(registry.into()), top, platform).await
    }

    /// Takes an OCI layout, or the output of `docker save`.
    pub(crate) async fn open(archive: Context, platform: &str) -> Result<Self> {
        if archive.file("index.json").is_ok() {
            let index = read_document(&archive, "index.json").await?;
            return Self::descend(Source::Archive(archive), index, platform).await;
        }
        if archive.file("manifest.json").is_err() {
            return Err(invalid("it is neither an OCI layout nor the output of `docker save`"));
        }
        let saved: Vec<Saved> =
            parse("manifest.json", &read_document(&archive, "manifest.json").await?)?;
        let [Saved { config: name, layers }] =
            saved.try_into().map_err(|_| manifest::several_images())?;
        let config = read_document(&archive, &name).await?;
        let stem = name.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
        let digest = format!("sha256:{stem}");
        if digits(&digest).is_ok() {
            verify("its config", &digest, &Sha256::of(&config))?;
        }
        Self::new(
            Source::Archive(archive),
            &config,
            layers.into_iter().map(Blob::Named).collect(),
            platform,
        )
    }

    async fn descend(mut source: Source, mut document: Vec<u8>, platform: &str) -> Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            match parse("its manifest", &document)? {
                Manifest::Index { manifests } => {
                    document = source
                        .document("manifests", &manifest::choose(manifests, platform)?.digest)
                        .await?;
                }
                Manifest::Image { config, layers } => {
                    let config = source.document("blobs", &config.digest).await?;
                    return Self::new(
                        source,
                        &config,
                        layers.into_iter().map(Blob::Described).collect(),
                        platform,
                    );
                }
            }
        }
        Err(invalid("its indexes are nested too deeply"))
    }

    fn new(source: Source, config: &[u8], layers: Vec<Blob>, platform: &str) -> Result<Self> {
        let mut configuration: Configuration = parse("its config", config)?;
        let diff_ids = configuration.rootfs.diff_ids.take().unwrap_or_default();
        if layers.len() > MAX_LAYERS {
            return Err(invalid(format!("it has more than {MAX_LAYERS} layers")));
        }
        if layers.len() != diff_ids.len() {
            return Err(invalid("its manifest and its config disagree on the number of layers"));
        }
        Ok(Self { config: configuration.into_config(platform)?, diff_ids, source, layers })
    }

    /// Every layer has been verified by the time this returns. Downloads are temporary files in
    /// `scratch`, freed with the stream. `limit` bounds them, and the layers' expansion.
    pub(crate) async fn flatten(
        mut self,
        scratch: &Path,
        limit: u64,
        report: &(dyn Fn(Event<'_>) + Sync),
    ) -> Result<ByteStream> {
        let size = |blob: &Blob| if let Blob::Described(it) = blob { it.size } else { 0 };
        let total = self.layers.iter().map(size).fold(0, u64::saturating_add);
        if total > limit {
            return Err(about("its download")(too_large(limit)));
        }
        let (mut layers, mut done) = (Vec::new(), 0);
        for (index, (blob, diff_id)) in self.layers.iter().zip(self.diff_ids).enumerate() {
            let subject = format!("layer {}", index + 1);
            let content = match (&mut self.source, blob) {
                (Source::Registry(registry), Blob::Described(blob)) => {
                    let progress = |bytes| report(Event::Download { bytes: done + bytes, total });
                    registry.download(blob, scratch, &progress).await?
                }
                (Source::Archive(archive), Blob::Described(blob)) => {
                    archive.file(&blob_path(&blob.digest)?)?
                }
                (Source::Archive(archive), Blob::Named(name)) => archive.file(name)?,
                (Source::Registry(_), Blob::Named(name)) => {
                    return Err(invalid(format!("{name} has no digest")));
                }
            };
            if let Blob::Described(blob) = blob {
                if content.length < blob.size {
                    return Err(about(subject)(io::ErrorKind::UnexpectedEof.into()));
                }
                verify(&subject, &blob.digest, &digest_of(content.clone()).await?)?;
            }
            done += size(blob);
            layers.push(Layer { content, diff_id });
        }
        let flattened = blocking(limit, |allowance| Flattened::plan(layers, allowance)).await?;
        Ok(produce(move |out| flattened.write(out)))
    }
}

impl Source {
    async fn document(&mut self, route: &str, digest: &str) -> Result<Vec<u8>> {
        let path = blob_path(digest)?;
        let document = match self {
            Self::Registry(registry) => registry.document(route, digest).await?,
            Self::Archive(archive) => read_document(archive, &path).await?,
        };
        verify("its manifest or config", digest, &Sha256::of(&document)).map(|()| document)
    }
}

fn blob_path(digest: &str) -> Result<String> {
    Ok(format!("blobs/sha256/{}", digits(digest)?))
}

async fn read_document(archive: &Context, name: &str) -> Result<Vec<u8>> {
    let (mut content, mut document) = (archive.file(name)?, Vec::new());
    if content.length > MAX_DOCUMENT_BYTES {
        return Err(invalid(format!("{name} is over {} MiB", MAX_DOCUMENT_BYTES >> 20)));
    }
    blocking(u64::MAX, move |_| {
        content.read_to_end(&mut document).map(|_| document).map_err(about("the archive"))
    })
    .await
}

pub(crate) async fn digest_of(content: Slice) -> Result<String> {
    blocking(u64::MAX, |allowance| {
        let mut hash = Sha256::new();
        io::copy(&mut allowance.meter(content), &mut hash).map_err(about("a download"))?;
        Ok(hash.finish())
    })
    .await
}
