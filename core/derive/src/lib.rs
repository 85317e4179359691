//! The derive macro for `Tree`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Field, Member, Result, parse_macro_input, parse_quote};

/// Implements `Tree` for a struct whose fields are trees, or are marked `#[tree(skip)]`.
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new_spanned(&input.ident, "`Tree` can only be derived for a struct"));
    };
    let (mut members, mut paths, mut differences) = (Vec::new(), Vec::new(), Vec::new());
    let bounds = &mut input.generics.make_where_clause().predicates;
    bounds.push(parse_quote!(Self: ::core::clone::Clone));
    let generic = input.generics.type_params().next().is_some();
    for (member, field) in data.fields.members().zip(&data.fields) {
        let name = match &member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(position) => position.index.to_string(),
        };
        let (skipped, ty, path) =
            (is_skipped(field)?, &field.ty, quote!(::oarlock::join_path(prefix, #name)));
        if generic {
            let bound =
                if skipped { quote!(::core::cmp::PartialEq) } else { quote!(::oarlock::Tree) };
            input.generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
        }
        if skipped {
            differences.push(quote!((self.#member != other.#member).then(|| #path)));
            continue;
        }
        differences
            .push(quote!(::oarlock::Tree::difference(&self.#member, &other.#member, &#path)));
        paths.push(path);
        members.push(member);
    }
    let name = &input.ident;
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #parameters ::oarlock::Tree for #name #arguments #bounds {
            fn visit<'leaf>(
                &'leaf self,
                prefix: &str,
                visitor: &mut dyn FnMut(&str, &'leaf ::oarlock::Tensor),
            ) {
                #(::oarlock::Tree::visit(&self.#members, &#paths, visitor);)*
            }

            fn visit_host_values(
                &mut self,
                prefix: &str,
                visitor: &mut dyn FnMut(&str, &mut dyn ::oarlock::HostValue),
            ) {
                #(::oarlock::Tree::visit_host_values(&mut self.#members, &#paths, visitor);)*
            }

            fn difference(&self, other: &Self, prefix: &str) -> ::core::option::Option<::std::string::String> {
                ::core::option::Option::None #(.or_else(|| #differences))*
            }

            fn visit_mut<'leaf>(
                &'leaf mut self,
                prefix: &str,
                visitor: &mut dyn FnMut(&str, &'leaf mut ::oarlock::Tensor),
            ) {
                #(::oarlock::Tree::visit_mut(&mut self.#members, &#paths, visitor);)*
            }
        }
    })
}

fn is_skipped(field: &Field) -> Result<bool> {
    let mut skipped = false;
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("tree")) {
        attribute.parse_nested_meta(|option| {
            skipped = option.path.is_ident("skip");
            if skipped { Ok(()) } else { Err(option.error("the only option is `skip`")) }
        })?;
    }
    Ok(skipped)
}
