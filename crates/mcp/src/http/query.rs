//! The scope in a URL. Its parameters are the flags of `warren mcp`: the operator writes the URL
//! beside the key, and no message from a model can change either.

use std::fmt::Display;

use warren_model::{Code, CreateSandbox, Error, Policy, Result};

use crate::Scope;

pub(super) fn scope(query: &str) -> Result<Scope> {
    let (mut create, mut label) = (CreateSandbox::default(), None);
    let mut policy = Policy::default();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let number = || value.parse().map_err(|_| invalid(&name, "must be a whole number"));
        let repeated = match &*name {
            "template" => create.template.replace(value.to_string()).is_some(),
            "vcpus" => create.vcpus.replace(number()?).is_some(),
            "memory_mib" => create.memory_mib.replace(number()?).is_some(),
            "disk_mib" => create.disk_mib.replace(number()?).is_some(),
            "label" => label.replace(value.to_string()).is_some(),
            _ => add_to_policy(&mut policy, &name, &value).map(|()| false)?,
        };
        if repeated {
            return Err(invalid(&name, "is given twice; give it once"));
        }
    }
    Scope::new(CreateSandbox { network: Some(policy), ..create }, label)
}

fn add_to_policy(policy: &mut Policy, name: &str, value: &str) -> Result<()> {
    match name {
        "allow" if value.starts_with('@') => {
            return Err(invalid(
                name,
                "takes no preset, as only `warren mcp` does; name the hosts",
            ));
        }
        "allow" => policy.allow.push(value.into()),
        "ask" => policy.ask.push(value.into()),
        "deny" => policy.deny.push(value.into()),
        "secret" => {
            let (secret, host) =
                value.split_once('@').ok_or_else(|| invalid(name, "must be NAME@HOST"))?;
            policy.send_secret(secret, host);
        }
        _ => {
            let known = "allow, ask, deny, secret, template, vcpus, memory_mib, disk_mib and label";
            return Err(invalid(name, format!("is unknown; there are {known}")));
        }
    }
    Ok(())
}

fn invalid(name: &str, fault: impl Display) -> Error {
    Code::InvalidRequest.because(format!("the parameter {name:?} in the URL {fault}"))
}
