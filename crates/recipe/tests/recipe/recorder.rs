//! A backend without VMs. Any command that contains `fail` fails.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use tempfile::TempDir;
use warren_model::Result;
use warren_protocol::archive::Reader;
use warren_recipe::*;

#[derive(Default)]
pub(crate) struct Record {
    pub calls: Vec<String>,
    pub processes: Vec<Process>,
    pub archives: Vec<(ImportTarget, Vec<u8>)>,
    pub mounts: Vec<GuestMount>,
    /// The network of the last sandbox launched.
    pub network: Option<Network>,
    pub running: usize,
    pub cache: HashMap<String, String>,
    captures: usize,
}

pub(crate) struct Recorder {
    /// The build context, and also the files of every sandbox.
    pub folder: TempDir,
    pub options: Options,
    record: Arc<Mutex<Record>>,
}

struct Fake(Arc<Mutex<Record>>, PathBuf);

pub(crate) fn parse(text: &str) -> Result<Recipe> {
    parse_dockerfile(text.as_bytes(), &BTreeMap::new(), None)
}

pub(crate) fn names(bytes: &[u8]) -> Vec<String> {
    let mut archive = Reader::new(bytes);
    std::iter::from_fn(|| archive.next_member().unwrap())
        .map(|(name, _)| String::from_utf8(name).unwrap())
        .collect()
}

impl Recorder {
    pub(crate) fn new() -> Self {
        let options = Options {
            scratch: std::env::temp_dir(),
            disk_bytes: 4 << 30,
            addresses: Arc::new(|ip| {
                if ip.is_loopback() { Access::HttpsOrHttp } else { Access::Refused }
            }),
            credentials: BTreeMap::new(),
            placeholders: BTreeMap::new(),
            force: false,
        };
        Self { folder: TempDir::new().unwrap(), options, record: Arc::default() }
    }

    pub(crate) fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let file = self.folder.path().join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, content).unwrap();
        file
    }

    pub(crate) async fn build(&self, dockerfile: &str) -> Result<Built> {
        self.run(Recipe { context: Some("context".into()), ..parse(dockerfile)? }).await
    }

    pub(crate) fn run(&self, recipe: Recipe) -> impl Future<Output = Result<Built>> + Send {
        self.record().calls.clear();
        async move { build(&recipe, self, &self.options).await }
    }
}

#[async_trait]
impl Backend for Recorder {
    async fn cached(&self, key: &str) -> Result<Option<String>> {
        Ok(self.record().cache.get(key).cloned())
    }

    async fn template(&self, name: &str) -> Result<Option<(String, Config)>> {
        let env = [("FROM_BASE".into(), "b".into())].into();
        Ok((name == "base").then(|| (name.into(), Config { env, ..Config::default() })))
    }

    async fn empty_disk(&self) -> Result<String> {
        Ok("empty".into())
    }

    async fn upload(&self, _: &str) -> Result<File> {
        let file = tempfile::tempfile().unwrap();
        pack_context(self.folder.path(), None, &file).map(|()| file)
    }

    async fn launch(&self, checkpoint: &str, network: Network) -> Result<Box<dyn Sandbox>> {
        let mut record = self.record();
        record.calls.push(format!("launch {checkpoint}"));
        record.running += 1;
        record.network = Some(network);
        assert_eq!(record.running, 1);
        Ok(Box::new(Fake(self.record.clone(), self.folder.path().into())))
    }

    fn report(&self, _: Event<'_>) {}
}

#[async_trait]
impl Sandbox for Fake {
    async fn run(
        &mut self,
        process: &Process,
        output: &mut (dyn for<'a> FnMut(&'a [u8]) + Send),
    ) -> Result<i32> {
        let text = process.argv.last().unwrap();
        self.0.lock().unwrap().calls.push(format!("run {text}"));
        self.0.lock().unwrap().processes.push(process.clone());
        output(&[b'.'; 100_000]);
        output(b"last words\n");
        Ok(text.contains("fail").into())
    }

    async fn unpack(&mut self, placement: &ImportTarget, archive: ByteStream) -> Result<()> {
        let bytes = archive.try_collect::<Vec<_>>().await?.concat();
        let mut record = self.0.lock().unwrap();
        record.calls.push("unpack".into());
        record.archives.push((placement.clone(), bytes));
        Ok(())
    }

    async fn pack(&mut self, path: &str) -> Result<ByteStream> {
        let mut bytes = Vec::new();
        pack_context(&self.1, None, &mut bytes).unwrap();
        self.0.lock().unwrap().calls.push(format!("pack {path}"));
        Ok(stream::iter([Ok(bytes.into())]).boxed())
    }

    async fn mount(&mut self, mounts: Vec<GuestMount>) -> Result<()> {
        let mut record = self.0.lock().unwrap();
        record.calls.push("mount".into());
        record.mounts = mounts;
        Ok(())
    }

    async fn unmount(&mut self) -> Result<()> {
        self.0.lock().unwrap().calls.push("unmount".into());
        Ok(())
    }

    async fn capture(&mut self, key: &str) -> Result<String> {
        let mut record = self.0.lock().unwrap();
        record.captures += 1;
        let id = format!("c{}", record.captures);
        record.cache.insert(key.into(), id.clone());
        Ok(id)
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        if let Ok(mut record) = self.0.lock() {
            record.running -= 1;
        }
    }
}
