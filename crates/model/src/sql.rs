//! Lets an id be bound to a query, and read from a row.

macro_rules! text_column {
    ($name:ident) => {
        const _: () = {
            use sqlx_core::any::{Any, AnyArgumentBuffer, AnyTypeInfo, AnyValueRef};
            use sqlx_core::decode::Decode;
            use sqlx_core::encode::{Encode, IsNull};
            use sqlx_core::error::BoxDynError;
            use sqlx_core::types::Type;

            impl Type<Any> for $name {
                fn type_info() -> AnyTypeInfo {
                    <String as Type<Any>>::type_info()
                }
            }

            impl Encode<'_, Any> for $name {
                fn encode_by_ref(
                    &self,
                    buffer: &mut AnyArgumentBuffer,
                ) -> Result<IsNull, BoxDynError> {
                    <String as Encode<Any>>::encode_by_ref(&self.0, buffer)
                }
            }

            impl<'r> Decode<'r, Any> for $name {
                fn decode(value: AnyValueRef<'r>) -> Result<Self, BoxDynError> {
                    <String as Decode<Any>>::decode(value).map(Self)
                }
            }
        };
    };
}

pub(crate) use text_column;
