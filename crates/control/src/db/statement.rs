//! A builder for dynamic SQL. sqlx's own builder writes `?`, which PostgreSQL refuses.

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, Arguments, AssertSqlSafe, Encode, Type};

/// The SQL text must be `'static`, so values can enter only as bound parameters.
#[derive(Default)]
pub(crate) struct Statement {
    text: String,
    arguments: AnyArguments,
}

impl Statement {
    pub(crate) fn new(text: &'static str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub(crate) fn push(&mut self, text: &'static str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    pub(crate) fn push_bind<'a>(&mut self, value: impl Encode<'a, Any> + Type<Any>) -> &mut Self {
        // Text and numbers always encode. If one did not, the statement would be refused.
        let number = self.arguments.len() + 1;
        let _ = self.arguments.add(value);
        self.text.push_str(&format!("${number}"));
        self
    }

    /// Binds a parenthesised list, as for `IN`. An empty list matches nothing.
    pub(crate) fn push_list(&mut self, values: impl IntoIterator<Item: AsRef<str>>) -> &mut Self {
        self.push("(NULL");
        for value in values {
            self.push(", ").push_bind(value.as_ref());
        }
        self.push(")")
    }

    pub(crate) fn build(&mut self) -> Query<'static, Any, AnyArguments> {
        let Self { text, arguments } = std::mem::take(self);
        sqlx::query_with(AssertSqlSafe(text), arguments)
    }
}
