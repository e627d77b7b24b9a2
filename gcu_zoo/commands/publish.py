"""gcu-zoo publish RUN --to DEST"""

from gcu_zoo.commands import command_parser


def run(argv: list[str]) -> None:
    parser = command_parser("publish")
    parser.add_argument("run", metavar="RUN", help="a finished run's folder, or a model published before")
    parser.add_argument(
        "--to",
        required=True,
        metavar="DEST",
        help="a folder, hf-hub:<org>/<repo> or wandb:<entity>/<project>/<artifact>[:<alias>]",
    )
    parser.add_argument("--fp16", action="store_true", help="store the weights in half the space")
    parser.add_argument("--public", action="store_true", help="make a new Hugging Face repository public")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that is there")
    args = parser.parse_args(argv)

    from gcu_zoo.zoo import publish

    address = publish(args.run, args.to, fp16=args.fp16, public=args.public, overwrite=args.overwrite)
    print(f"Published to {address}")
