//! Macros for types that are stored and shown as text.

/// Defines an enum that is one word in JSON, in files and on screen. It is read in any letter case.
// The word is a `tt`, since utoipa overlooks a `rename` that comes as a `literal`.
macro_rules! words {
    ($(#[$enum_doc:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:tt,)+ }) => {
        $(#[$enum_doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::base::error::UserError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let plain = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
                let found = Self::ALL.iter().find(|variant| plain(&variant.to_string()) == plain(text));
                found.copied().ok_or_else(|| {
                    let text = $crate::base::error::quoted(text);
                    let words = [$($word,)+].join(", ");
                    Self::Err::new(format!("{text} is none of: {words}"))
                })
            }
        }
    };
}

/// Adds the conversions for a type that serde stores as the text that it displays.
macro_rules! stored_as_text {
    ($name:ident) => {
        impl TryFrom<String> for $name {
            type Error = <Self as std::str::FromStr>::Err;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    };
}
