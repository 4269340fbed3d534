"""List prices from the AWS Price List API."""

import json
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from orchestrator.clusters.aws.account import AwsAccount, suppress_error_codes
from orchestrator.errors import ConfigError, describe_root_cause

_MIN_HOURS_PER_MONTH = 28 * 24
_LINUX_INSTANCE_ATTRIBUTES = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "operation": "RunInstances",
}
_GP3_ATTRIBUTES = {"productFamily": "Storage", "volumeApiName": "gp3"}


class PriceLookup:
    """Prices for one plan. An unknown price is 0 until `raise_if_incomplete` reports it.

    A price from the settings applies only if it exceeds the list price, because the user may have
    entered a spot price or the price of another instance type.
    """

    def __init__(self, account: AwsAccount) -> None:
        self._account = account
        self._missing_settings: list[str] = []
        self._api_error = ""

    def get_instance_price(
        self, instance_type: str, configured_price: float | None, setting: str
    ) -> float:
        """Return the on-demand price in USD per hour, which is also the maximum spot price."""
        attributes = _LINUX_INSTANCE_ATTRIBUTES | {"instanceType": instance_type}
        price = max(configured_price or 0, self._fetch_list_price("Hrs", attributes))
        if not price:
            self._missing_settings.append(f"{setting} (an hour of {instance_type} on demand)")
        return price

    def get_disk_price(self, configured_monthly_price: float | None) -> float:
        """Return the price of gp3 storage in USD per GB per hour."""
        list_price = self._fetch_list_price("GB-Mo", _GP3_ATTRIBUTES)
        monthly_price = max(configured_monthly_price or 0, list_price)
        if not monthly_price:
            self._missing_settings.append("cluster.disk_usd_per_gb_month (a GB of gp3 for a month)")
        return monthly_price / _MIN_HOURS_PER_MONTH

    def raise_if_incomplete(self) -> None:
        """Raise one `ConfigError` that lists the settings for all unknown prices."""
        if self._missing_settings:
            raise ConfigError(
                "The budget cannot be enforced without prices, and AWS returned none for "
                f"{self._account.region}{self._api_error}.\nLook them up at "
                "https://aws.amazon.com/ec2/pricing/on-demand/ and set, in USD:\n  "
                + "\n  ".join(self._missing_settings)
            )

    def _fetch_list_price(self, unit: str, attributes: dict[str, str]) -> float:
        """Return the highest price per `unit` among the products with `attributes`, or 0."""
        if self._api_error:
            return 0
        filters = [
            {"Type": "TERM_MATCH", "Field": field, "Value": value}
            for field, value in (attributes | {"regionCode": self._account.region}).items()
        ]
        try:
            products = self._account.list_items(
                "pricing", "get_products", "PriceList", ServiceCode="AmazonEC2", Filters=filters
            )
        except (BotoCoreError, ClientError) as error:
            self._api_error = f" ({describe_root_cause(error)[:200]})"
            return 0
        prices = (price for text in products for price in _parse_prices(json.loads(text), unit))
        return max(prices, default=0)


def fetch_spot_price(account: AwsAccount, instance_type: str) -> float | None:
    """Return the highest current spot price across zones, in USD per hour, for display only."""
    with suppress_error_codes("UnauthorizedOperation"):
        prices = account.list_items(
            "ec2",
            "describe_spot_price_history",
            "SpotPriceHistory[].SpotPrice",
            InstanceTypes=[instance_type],
            ProductDescriptions=["Linux/UNIX"],
            StartTime=account.get_current_time(),
        )
        return max(map(float, prices), default=None)
    return None


def _parse_prices(product: dict[str, Any], unit: str) -> list[float]:
    return [
        float(dimension["pricePerUnit"].get("USD", 0))
        for term in product["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
        if dimension["unit"].lower().startswith(unit.lower())
    ]
