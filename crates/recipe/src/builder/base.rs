//! What a stage starts, copies or mounts from: another stage, a template or an image.

use warren_model::{Code, Result};

use super::state::{Builder, Options, State};
use super::{Event, Network, stage};
use crate::image::Image;
use crate::streams::invalid;
use crate::{Base, Config, ImportTarget, Reference, platform};

impl Builder<'_> {
    /// The checkpoint that a step reads from. Ends the stage's VM: a build runs only one at a time.
    pub(super) async fn origin(&self, state: &mut State, base: &Base) -> Result<String> {
        state.sandbox = None;
        Ok(self.base(base, platform::HOST).await?.0)
    }

    pub(super) async fn base(&self, base: &Base, platform: &str) -> Result<(String, Config)> {
        let image = match base {
            Base::Scratch => return Ok((self.backend.empty_disk().await?, Config::default())),
            Base::Stage(index) => {
                let earlier =
                    self.stages.get(index).map(|it| (it.checkpoint.clone(), it.config.clone()));
                return earlier
                    .ok_or_else(|| invalid(format!("stage {index} is not an earlier one")));
            }
            Base::Template(name) => {
                let missing =
                    || Code::TemplateNotFound.because(format!("there is no template {name:?}"));
                return self.backend.template(name).await?.ok_or_else(missing);
            }
            Base::Name(name) => match self.backend.template(name).await? {
                Some(template) if platform == platform::HOST => return Ok(template),
                Some(_) => return Err(invalid("a template is only for the host's --platform")),
                None => self.pull(name.parse()?, platform).await?,
            },
            Base::Image(name) => self.pull(name.parse()?, platform).await?,
            Base::Archive(id) => {
                Image::open(self.open(self.backend.upload(id).await?).await?, platform).await?
            }
        };
        let config = image.config.clone();
        Ok((self.import(image).await?, config))
    }

    async fn pull(&self, reference: Reference, platform: &str) -> Result<Image> {
        let login = self.options.credentials.iter().find(|(registry, _)| reference.is_in(registry));
        Image::pull(
            &reference,
            platform,
            login.map(|(_, login)| login.clone()),
            self.options.addresses.clone(),
        )
        .await
    }

    async fn import(&self, image: Image) -> Result<String> {
        let workdir = image.config.workdir.clone();
        let key = super::state::key(("image", &image.diff_ids, &workdir))?;
        if let Some(checkpoint) = self.backend.cached(&key).await? {
            self.backend.report(Event::Cached);
            return Ok(checkpoint);
        }
        let Options { scratch, disk_bytes, .. } = self.options;
        let files =
            image.flatten(scratch, *disk_bytes, &|event| self.backend.report(event)).await?;
        let mut sandbox =
            self.backend.launch(&self.backend.empty_disk().await?, Network::None).await?;
        sandbox.unpack(&ImportTarget::Root, files).await?;
        if let Some(path) = workdir {
            // Images may lack their working directory, since container runtimes create it.
            sandbox
                .unpack(&ImportTarget::Directory { path, owner: None }, stage::no_files())
                .await?;
        }
        sandbox.capture(&key).await
    }
}
