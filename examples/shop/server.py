"""A small shop to train on: python examples/shop/server.py [--port 8700]

The cart lives in a cookie, so the server has no state and no episode sees another's.
"""

import argparse
import contextlib
import re
from dataclasses import dataclass
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass(frozen=True)
class Product:
    name: str
    category: str
    price: int
    detail: str


PRODUCTS = {
    1: Product("Blue mug", "Kitchen", 9, "Stoneware. Holds 350 ml."),
    2: Product("Travel mug", "Kitchen", 18, "Steel, with a lid. Holds 450 ml."),
    3: Product("Iron kettle", "Kitchen", 42, "Cast iron. Holds 1.2 litres."),
    4: Product("Bread knife", "Kitchen", 27, "A serrated blade of 21 cm."),
    5: Product("Desk lamp", "Office", 35, "Brass. Takes an E14 bulb."),
    6: Product("Floor lamp", "Office", 89, "Oak, 160 cm tall. Takes an E27 bulb."),
    7: Product("Notebook", "Office", 6, "Dotted paper, 192 pages."),
    8: Product("Fountain pen", "Office", 24, "A fine steel nib."),
    9: Product("Watering can", "Garden", 16, "Zinc. Holds 5 litres."),
    10: Product("Hand trowel", "Garden", 11, "Steel, with an ash handle."),
    11: Product("Clay pot", "Garden", 7, "Frost-proof, 18 cm across."),
    12: Product("Garden hose", "Garden", 31, "Rubber, 25 m long."),
}
CATEGORIES = ("Kitchen", "Office", "Garden")
DELIVERY = {"standard": 4, "express": 12}
MAX_QUANTITY = 20
MAX_FORM_BYTES = 4096
STYLE = """
body { font: 18px sans-serif; margin: 0; color: #222 }
nav { background: #e8f0ea; padding: 12px 24px } nav a, nav form { margin-right: 16px }
nav form { display: inline } main { padding: 0 24px } li { margin: 10px 0 }
input, select, button { font: inherit; padding: 4px }
"""

Cart = dict[int, int]
Fields = dict[str, str]


def layout(title: str, body: str, cart: Cart) -> str:
    links = "".join(f'<a href="/search?category={name}">{name}</a>' for name in CATEGORIES)
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">
<title>{escape(title)} - Corner Shop</title><link rel="icon" href="data:,"><style>{STYLE}</style>
<nav><a href="/"><b>Corner Shop</b></a>{links}<a href="/help">Help</a>
<a href="/cart" id="cart">Cart ({sum(cart.values())})</a>
<form action="/search"><input name="q" aria-label="Search the shop" size="14">
<button>Search</button></form></nav><main><h1>{escape(title)}</h1>{body}</main></html>"""


def listing(numbers: list[int]) -> str:
    items = "".join(
        f'<li><a href="/product/{n}">{PRODUCTS[n].name}</a> ${PRODUCTS[n].price}</li>'
        for n in numbers
    )
    return f'<ul id="products">{items}</ul>' if items else "<p>Nothing was found.</p>"


def search(fields: Fields) -> tuple[str, str]:
    query, category = fields.get("q", ""), fields.get("category", "")
    found = [
        number
        for number, product in PRODUCTS.items()
        if category in ("", product.category)
        and all(
            word in f"{product.name} {product.detail}".lower() for word in query.lower().split()
        )
    ]
    by_price = fields.get("sort") == "price"
    found.sort(key=lambda n: PRODUCTS[n].price if by_price else PRODUCTS[n].name)
    form = f"""<form action="/search"><input type="hidden" name="q" value="{escape(query)}">
<input type="hidden" name="category" value="{escape(category)}">
<label>Sort by <select name="sort"><option value="name">Name</option>
<option value="price"{" selected" * by_price}>Price</option></select></label>
<button>Sort</button></form>"""
    return category or f"Results for “{query}”", form + listing(found)


def product_page(number: int) -> tuple[str, str]:
    product = PRODUCTS[number]
    body = f"""<p id="price">${product.price}</p><p>{product.detail}</p>
<form method="post" action="/cart"><input type="hidden" name="product" value="{number}">
<label>Quantity <input name="quantity" type="number" value="1" min="1" max="{MAX_QUANTITY}"></label>
<button>Add to cart</button></form>"""
    return product.name, body


def contents(cart: Cart, delivery: int = 0) -> str:
    items = "".join(f"<li>{count} x {PRODUCTS[n].name}</li>" for n, count in cart.items())
    total = sum(count * PRODUCTS[n].price for n, count in cart.items()) + delivery
    return f'<ul id="items">{items}</ul><p id="total">Total: ${total}</p>'


def page(path: str, fields: Fields, cart: Cart) -> tuple[str, str] | None:
    """The title and body at an address."""
    if path == "/":
        return "Welcome", "<p>Popular this week:</p>" + listing([1, 5, 9])
    if path == "/search":
        return search(fields)
    if (match := re.fullmatch(r"/product/([0-9]{1,2})", path)) and int(match[1]) in PRODUCTS:
        return product_page(int(match[1]))
    if path == "/help":
        return "Help", (
            f"<p>Standard delivery costs ${DELIVERY['standard']} and takes 5 days. Express costs "
            f"${DELIVERY['express']} and takes 1 day.</p><p>Returns are free for 45 days.</p>"
        )
    if path in ("/cart", "/checkout", "/order") and not cart:
        return "Your cart", "<p>It is empty.</p>"
    if path == "/cart":
        return "Your cart", contents(cart) + '<a href="/checkout">Check out</a>'
    if path == "/order" and fields.get("name", "").strip() and fields.get("delivery") in DELIVERY:
        thanks = f"Thank you, {escape(fields['name'])}. Delivery: {fields['delivery']}."
        return "Order placed", f'<p id="thanks">{thanks}</p>' + contents(
            cart, DELIVERY[fields["delivery"]]
        )
    if path in ("/checkout", "/order"):
        options = "".join(f"<option>{name}</option>" for name in DELIVERY)
        form = f"""<form method="post" action="/order">
<p><label>Name <input name="name" required></label></p>
<p><label>Delivery <select name="delivery">{options}</select></label></p>
<button>Place order</button></form>"""
        return "Checkout", form
    return None


def with_items(cart: Cart, items: list[tuple[str, str]]) -> Cart:
    """Adds pairs of product and quantity, without those that make no sense."""
    cart = dict(cart)
    for product, quantity in items:
        if re.fullmatch(r"[0-9]{1,2} [1-9][0-9]?", f"{product} {quantity}"):
            cart[int(product)] = min(cart.get(int(product), 0) + int(quantity), MAX_QUANTITY)
    return {number: count for number, count in cart.items() if number in PRODUCTS}


class Shop(BaseHTTPRequestHandler):
    timeout = 30

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        self._show(address.path, dict(parse_qsl(address.query)))

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > MAX_FORM_BYTES:
            self.send_error(400, "A form needs a length of at most 4 KiB")
            return
        fields = dict(parse_qsl(self.rfile.read(int(length)).decode(errors="replace")))
        if self.path != "/cart":
            self._show(self.path, fields)
            return
        cart = with_items(self._cart(), [(fields.get("product", ""), fields.get("quantity", ""))])
        packed = "&".join(f"{number}={count}" for number, count in cart.items())
        self.send_response(303)
        self.send_header("Set-Cookie", f"cart={packed}; Path=/; SameSite=Strict")
        self.send_header("Location", "/cart")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        """Training would print thousands of lines."""

    def _cart(self) -> Cart:
        cookie = re.search(r"(?:^|; )cart=([0-9=&]*)", self.headers.get("Cookie", ""))
        return with_items({}, parse_qsl(cookie[1]) if cookie else [])

    def _show(self, path: str, fields: Fields) -> None:
        cart = self._cart()
        found = page(path, fields, cart)
        ordered = found is not None and found[0] == "Order placed"
        body = layout(*(found or ("Not found", "")), {} if ordered else cart).encode()
        self.send_response(200 if found else 404)
        if ordered:
            self.send_header("Set-Cookie", "cart=; Path=/; Max-Age=0")
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8700, help="the task files expect 8700")
    port = parser.parse_args().port
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Shop)
    except (OSError, OverflowError) as error:
        raise SystemExit(f"Cannot serve on port {port}: {error}") from None
    print(f"The shop is at http://127.0.0.1:{server.server_port}", flush=True)
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
